#pragma once

#include "format/train/lossy_trainer.h"
#include "tools/engine/training/excerpts.h"

namespace kvtrie {

// This many excerpts are used, from the first on.
constexpr size_t kProbedExcerpts = 4;

// Measures what matters to the model by rounds of probes with noise (noise_round.h), and tells the
// trainers. The parts of the first rounds are the heads, in old rows and then in recent ones. Those
// of the last are bands of rows: the old ones by their likeness to the sink, and the recent ones by
// age.
//
// A head's **energy** is the squared response to noise of unit variance in one of its rows.
void measure_sensitivity(ProbedModel& model, const Excerpts& excerpts, LossyTrainer& trainer,
                         const LinearAlgebra& algebra, Journal& journal, ProgressToken& progress);

}  // namespace kvtrie
