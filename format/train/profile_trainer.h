#pragma once

// A **profile** holds what was trained for one model: predictors for the exact codec, and bases for
// the lossy one. This folder takes rows out of files and archives, feeds them to the trainers in
// codec/train, and collects the results in a ProfileFile. It runs no model; tools/engine/training
// does that when the input is text.
//
// Each **kind** of section, which is its planes' widths and whether it slides, gets a trainer of
// its own. A kind that has too few rows gets no predictor.
//
// ProfileTrainer fits the predictors, in one pass. It leaves out the stored rows of near-copies and
// lossy segments. LossyTrainer (lossy_trainer.h) fits the bases, for which it needs the frames that
// ProfileTrainer found, the model's sensitivity, and several passes over the rows.

#include <map>
#include <unordered_set>

#include "codec/train/section_trainer.h"
#include "format/container/archive.h"
#include "format/container/profile_file.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// Fits a profile on one model's caches, with predictors for each kind of section that they have.
class ProfileTrainer {
 public:
  ProfileTrainer(ModelHints hints, MakeRegression& make, Runtime& runtime)
      : hints_(std::move(hints)), make_(&make), runtime_(runtime) {}
  // This one finds only the frames, for a profile that has nothing but bases.
  ProfileTrainer(ModelHints hints, Runtime& runtime)
      : hints_(std::move(hints)), runtime_(runtime), most_rows_(kRowsForFrames) {}

  // A kind of section takes no more rows once it has this many.
  void set_most_rows(size_t rows) { most_rows_ = rows; }
  // These add the rows of a file or of a stored session, and count their bytes as the runtime's
  // progress.
  void add(const Source& file, const CacheLayout& layout, Rotation rotation);
  void add(Archive& archive, const Session& session, Rotation rotation);

  // Returns the trainer for that kind of section, or null if no rows of it have been added.
  SectionTrainer* find(const SectionKind& kind);

  // For the kind of section with the most rows, these return how many it has, and how many would be
  // ample.
  size_t rows() const;
  size_t ample_rows() const;
  // Returns the number of planes that `fit` will count as progress.
  uint64_t work() const;
  // Returns the fitted profile. Throws, saying how many are needed, if there are too few rows.
  ProfileFile fit(const ModelIdentity& identity);

 private:
  static constexpr size_t kRowsForFrames = 512;

  // Returns the section's trainer, or null if the section cannot be predicted or its kind needs no
  // more rows.
  SectionTrainer* trainer_for(const Section& section);
  const SectionTrainer& fullest() const;

  ModelHints hints_;
  MakeRegression* make_ = nullptr;
  Runtime& runtime_;
  size_t most_rows_ = SIZE_MAX;
  std::map<SectionKind, SectionTrainer> trainers_;
  std::unordered_set<Digest, DigestHash> whole_segments_;  // that have been added
};

}  // namespace kvtrie
