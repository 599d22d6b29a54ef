#pragma once

#include "tools/engine/training/noisy_state.h"
#include "tools/engine/training/trained_model.h"

namespace kvtrie {

// A round of probes runs one continuation after many noisy forms of one state. A server gives
// probabilities only a token at a time, but it runs a continuation in one batch and saves the
// result. So the response to a probe is what the continuation's rows become in the deepest layers.
struct NoiseRound {
  ByteView state;
  const CacheLayout& layout;
  std::span<const ProbedHead> heads;
  size_t parts = 0;
  // This gives the noise's proportions. The round finds its size, and keeps it within each head's
  // spread.
  NoisyState::NoiseOf noise_of;
  uint32_t seed = 0;
};

struct RoundResult {
  std::vector<double> effects;   // This is the squared length of each part's effect,
  NoisyState::NoiseOf noise_of;  // under this noise.
};

// Returns how many of a section's deepest layers the response is read from.
uint32_t observed_layers(uint32_t layers);

RoundResult run_round(TrainedModel& model, const NoiseRound& round,
                      std::span<const Token> continuation, const LinearAlgebra& algebra);

}  // namespace kvtrie
