#pragma once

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
      : hints_(std::move(hints)), make_(make), runtime_(runtime) {}

  // A kind of section that has had so many rows takes no more.
  void set_most_rows(size_t rows) { most_rows_ = rows; }
  // Both report the bytes of the rows to the workers' observer.
  void add(const Source& file, const CacheLayout& layout, Rotation rotation);
  void add(Archive& archive, const Session& session, Rotation rotation);

  // Null unless rows of that kind have been added.
  SectionTrainer* find(const SectionKind& kind);

  // Those of the kind that has the most.
  size_t rows() const;
  size_t ample_rows() const;
  // The number of planes that `fit` will report to the observer.
  uint64_t work() const;
  // Throws, saying how many are needed, if there are too few rows.
  ProfileFile fit(const ModelIdentity& identity);

 private:
  // Null if it cannot be predicted, or needs no more rows.
  SectionTrainer* trainer_for(const Section& section);
  const SectionTrainer& fullest() const;

  ModelHints hints_;
  MakeRegression& make_;
  Runtime& runtime_;
  size_t most_rows_ = SIZE_MAX;
  std::map<SectionKind, SectionTrainer> trainers_;
  std::unordered_set<Digest, DigestHash> whole_segments_;  // that have been added
};

}  // namespace kvtrie
