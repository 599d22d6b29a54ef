#pragma once

#include "codec/train/basis_trainer.h"
#include "format/train/profile_trainer.h"

namespace kvtrie {

// Fits the lossy codec's bases for each kind of section. That takes several passes over the rows,
// so they must be in an archive.
class LossyTrainer {
 public:
  // `exact` supplies the frames, so it must see each passage first.
  LossyTrainer(ProfileTrainer& exact, const LinearAlgebra& algebra, Runtime& runtime)
      : exact_(exact), algebra_(algebra), runtime_(runtime) {}

  // Adds a passage: the session's rows from position `first` up to `end`. Without gradients,
  // `has_digits` says which positions' tokens have a digit.
  void add_passage(Archive& archive, Session session, Rotation rotation, uint32_t first = 0,
                   uint32_t end = UINT32_MAX, std::vector<bool> has_digits = {});
  // Adds the gradients for a context that the last passage begins with. `file` is the state after
  // the continuation.
  void add_probe(const Source& file, const CacheLayout& layout, std::span<PlaneGradient> gradients);

  // Without gradients, this comes after all the passages. It returns a trainer for each kind of
  // section that has old rows and can be lossy, whose sensitivity is then to be set.
  std::map<SectionKind, BasisTrainer>& study();
  // Returns the likeness to the sink of each row of a section of such a kind.
  std::vector<float> likeness(const Source& file, const Section& section, Rotation rotation);

  // Returns how often `fit` will call `on_step`, or 0 if no basis can be fitted.
  uint64_t work() const;
  // Fits the bases and adds them to `profile`, with no calibration.
  void fit(ProfileFile& profile, const std::function<void()>& on_step);

 private:
  struct Passage {
    Archive* archive = nullptr;
    Session session;
    bool rotated = false;
    uint32_t first = 0;
    uint32_t end = 0;
    std::vector<bool> has_digits;
    std::map<SectionKind, std::vector<size_t>> probes;
  };
  using Visit = std::function<void(const TrainingBlock&)>;

  // Returns null unless the section can have a basis.
  SectionTrainer* frames_for(const Section& section);
  void pass_over(const SectionKind& kind, bool only_sinks, const Visit& visit);

  ProfileTrainer& exact_;
  const LinearAlgebra& algebra_;
  Runtime& runtime_;
  std::vector<Passage> passages_;
  std::map<SectionKind, BasisTrainer> trainers_;
};

}  // namespace kvtrie
