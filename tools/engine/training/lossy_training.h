#pragma once

// training/ makes a profile from text, by running a model over it and handing the caches to the
// trainers in format/train. training_text.h cuts the text into **passages**, each of which is
// prefilled from an empty context. trained_model.h is all that this needs of a model.
//
// The exact codec's predictors need only the passages' rows. The lossy codec's bases also need:
//
//   probes  gradients of the model's output with respect to the cache, which show what matters;
//   trials  the start of a passage, stored lossily, and the tokens that follow it.
//
// **Calibration** restores the trials at several step levels, and measures the KL divergence of the
// model's predictions from those after the exact cache. The profile keeps these points, by which a
// writer later turns the divergence that a user allows into a step level.

#include "format/container/archive_writer.h"
#include "format/train/lossy_trainer.h"
#include "tools/engine/training/trained_model.h"

namespace kvtrie {

using Passages = std::span<const std::vector<Token>>;

// This is the part of training that is for the lossy codec: it probes the model as the passages are
// prefilled, fits the bases, and calibrates their steps against the model's predictions.
class LossyTraining {
 public:
  // A shorter passage has no old rows before its continuation.
  static constexpr size_t kLeastPassageTokens = 640;

  // The passages' rows wait in a file with no name beside `output`.
  LossyTraining(TrainedModel& model, ProfileTrainer& exact, const LinearAlgebra& algebra,
                Passages passages, const std::filesystem::path& output, Runtime& runtime);

  // Each passage goes through these in turn. The second follows its rows being added to the exact
  // trainer.
  void prefill(size_t passage);
  void study(size_t passage, const Source& file);

  // Adds the bases and their calibration to `profile`. Returns false if the model's attention could
  // not be probed.
  bool finish(ProfileFile& profile);

 private:
  // A trial is the state of a passage's start, and the tokens that come next.
  struct Trial {
    Session start;
    std::span<const Token> earlier;
    std::span<const Token> next;
  };

  size_t continuation_of(size_t passage) const;
  Session keep(const Source& file);
  void probe_quotes(const Trial& trial);
  std::vector<Calibration> measure(const ProfileFile& profile, std::span<const int> levels,
                                   size_t trials);
  void calibrate(ProfileFile& profile);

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
  size_t kept_ = 0;
};

// Runs each passage through the model, for the trainer and for `lossy`, which may be null.
void add_passages(TrainedModel& model, Passages passages, ProfileTrainer& trainer,
                  LossyTraining* lossy);

}  // namespace kvtrie
