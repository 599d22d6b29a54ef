#pragma once

#include "codec/train/basis_trainer.h"
#include "format/train/profile_trainer.h"

namespace kvtrie {

// Fits the lossy codec's bases for each kind of section. That takes several passes over the rows,
// so they are kept in an archive.
class LossyTrainer {
 public:
  // `exact` supplies the frames, so it must see each passage first.
  LossyTrainer(ProfileTrainer& exact, const LinearAlgebra& algebra, Archive& scratch,
               Runtime& runtime)
      : exact_(exact), algebra_(algebra), scratch_(scratch), runtime_(runtime) {}

  // Adds a passage, whose rows are those of `session` in the scratch archive.
  void add_passage(Session session, Rotation rotation);
  // Adds the gradients for a context that the last passage begins with. `file` is the state after
  // the continuation.
  void add_probe(const Source& file, const CacheLayout& layout, std::span<PlaneGradient> gradients);

  // Returns how often `fit` will call `on_step`, or 0 if no basis can be fitted.
  uint64_t work() const;
  // Fits the bases and adds them to `profile`, with no calibration.
  void fit(ProfileFile& profile, const std::function<void()>& on_step);

 private:
  struct Passage {
    Session session;
    bool rotated = false;
    std::map<SectionKind, std::vector<size_t>> probes;
  };

  void pass_over(const SectionKind& kind, const std::function<void(const TrainingBlock&)>& visit);

  ProfileTrainer& exact_;
  const LinearAlgebra& algebra_;
  Archive& scratch_;
  Runtime& runtime_;
  std::vector<Passage> passages_;
  std::map<SectionKind, BasisTrainer> trainers_;
};

}  // namespace kvtrie
