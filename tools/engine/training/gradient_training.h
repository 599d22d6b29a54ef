#pragma once

#include "format/container/archive_writer.h"
#include "format/train/lossy_trainer.h"
#include "tools/engine/training/calibration.h"

namespace kvtrie {

using Passages = std::span<const std::vector<Token>>;

// This trains the lossy codec with gradients, for a model whose sliding layers keep all their rows.
// It probes the model as the passages are
// prefilled, fits the bases, and calibrates their steps against the model's predictions.
class GradientTraining {
 public:
  // The passages' rows wait in a file with no name beside `output`.
  GradientTraining(TrainedModel& model, ProfileTrainer& exact, const LinearAlgebra& algebra,
                   Passages passages, const std::filesystem::path& output, Runtime& runtime);

  // Each passage goes through these in turn. The second follows its rows being added to the exact
  // trainer.
  void prefill(size_t passage);
  void study(size_t passage, const Source& file);

  // Adds the bases and their calibration to `profile`. Returns false if the model's attention could
  // not be probed.
  bool finish(ProfileFile& profile);

 private:
  size_t continuation_of(size_t passage) const;
  Session keep(const Source& file);
  void probe_quotes(const Trial& trial);

  TrainedModel& model_;
  Passages passages_;
  std::filesystem::path output_;
  Runtime& runtime_;

  std::unique_ptr<ArchiveWriter> scratch_;
  LossyTrainer trainer_;
  std::vector<bool> probed_;
  std::vector<bool> tried_;
  std::vector<PlaneGradient> gradients_;
  std::vector<Trial> trials_;
  std::span<const Token> earlier_;  // These tokens come before the last trial's continuation.
  size_t kept_ = 0;
};

// Runs each passage through the model, for the trainer and for `lossy`, which may be null.
void prefill_passages(TrainedModel& model, Passages passages, ProfileTrainer& trainer,
                      GradientTraining* lossy);

}  // namespace kvtrie
