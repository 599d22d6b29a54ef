#pragma once

#include "format/train/profile_trainer.h"
#include "tools/cli/flags/training_inputs.h"
#include "tools/library/passages.h"

namespace kvtrie {

// This gathers the rows that `train` is given, and those that it prefills. They go to the exact
// codec's trainer at once. Probes and calibration read them several times, so for those they are
// kept as passages.
class TrainingRows {
 public:
  // The trainer may be null. What is in no archive is kept in a file with no name beside `output`.
  TrainingRows(const ModelSpec& model, ProfileTrainer* trainer, std::filesystem::path output,
               Context& context)
      : model_(model),
        trainer_(trainer),
        output_(std::move(output)),
        context_(context),
        identity_(model.identity()) {}

  // From now on passages are kept, until they have that many different tokens.
  void keep_passages(size_t most_tokens) { most_tokens_ = most_tokens; }
  // From now on nothing more goes to the trainer.
  void leave_trainer() { trainer_ = nullptr; }

  void add(const TrainingInputs& inputs);
  void add(const Source& file, Rotation rotation);

  // Returns the model's identity, or else that which the archives record.
  const ModelIdentity& identity() const { return identity_; }
  std::vector<Passage>& passages() { return passages_; }
  bool has_lossy_rows() const { return has_lossy_rows_; }

 private:
  Rotation rotation_of(ModelIdentity recorded) const;
  std::vector<SessionEntry> sessions_of_model(Archive& archive);
  bool fits_model(Archive& archive, const Session& session) const;
  void add_archive(const std::filesystem::path& path);
  void add_caches(const std::vector<std::filesystem::path>& paths);
  void keep(const std::shared_ptr<Archive>& archive, std::span<const SessionEntry> sessions);

  const ModelSpec& model_;
  ProfileTrainer* trainer_;
  std::filesystem::path output_;
  Context& context_;
  ModelIdentity identity_;
  size_t most_tokens_ = 0;
  std::shared_ptr<ArchiveWriter> scratch_;
  size_t scratch_sessions_ = 0;
  std::vector<Passage> passages_;
  bool has_lossy_rows_ = false;
};

}  // namespace kvtrie
