#pragma once

#include "format/container/profile_file.h"
#include "tools/engine/training/journal.h"
#include "tools/library/disk_budget.h"

namespace kvtrie {

// This keeps what the trainer has done so far in two files beside the archive, so that it can go on
// after a restart: the results of its probes and trials, and the **draft**, which is the profile
// before it is calibrated. The draft counts against the size limit, and is not kept if there is no
// room for it.
class TrainingProgress {
 public:
  // Where several models may be trained, each has files of its own, whose names have its `key`.
  TrainingProgress(const std::filesystem::path& archive, DiskBudget& budget,
                   std::optional<uint64_t> key = std::nullopt);
  ~TrainingProgress() { budget_.release_from_file(claimed_bytes_); }
  TrainingProgress(const TrainingProgress&) = delete;
  TrainingProgress& operator=(const TrainingProgress&) = delete;

  // These pass over what the files have of another model, or of rows of another shape.
  Journal journal(const ModelIdentity& model, const SectionKind& kind) const;
  std::optional<ProfileFile> read_draft(const ModelIdentity& model) const;
  void keep_draft(const ProfileFile& draft);
  // Removes both files.
  void clear();

  // Removes the files of all models.
  static void clear_all(const std::filesystem::path& archive);

 private:
  void remove_draft();

  std::filesystem::path draft_path_;
  std::filesystem::path journal_path_;
  DiskBudget& budget_;
  uint64_t claimed_bytes_ = 0;
};

}  // namespace kvtrie
