#pragma once

#include "format/train/profile_trainer.h"
#include "tools/engine/training/excerpts.h"

namespace kvtrie {

// This trains the lossy codec with no gradients, on passages whose rows are stored. Its steps are
// taken in this order, but a profile that has bases already may begin at any.
class ProbeTraining {
 public:
  // The arguments must outlive this object. Throws if the passages are too short.
  ProbeTraining(ProbedModel& model, std::span<const Passage> passages, Journal& journal,
                const std::filesystem::path& scratch, Runtime& runtime);

  // Returns the engine's noise floor, which needs no profile.
  double floor();
  // Probes the model, and adds the bases to the profile. `frames` must have seen some of the rows.
  // Throws if no section of the passages can be lossy.
  void fit(ProfileTrainer& frames, const LinearAlgebra& algebra, ProfileFile& profile);
  // If the model has states of matrices, this also gives the profile steps for those.
  void calibrate(ProfileFile& profile, std::optional<MatrixShape> state_shape);
  // Returns what these options, which must name a profile, do to other excerpts than those of
  // `calibrate`.
  SampleCheck check(const CodingOptions& options);

 private:
  ProbedModel& model_;
  std::span<const Passage> passages_;
  Journal& journal_;
  Runtime& runtime_;
  Excerpts excerpts_;
  Calibrator calibrator_;
};

// Returns how a sample's divergence is told to the user.
std::string describe(const SampleCheck& check);

}  // namespace kvtrie
