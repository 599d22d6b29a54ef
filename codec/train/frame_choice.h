#pragma once

#include <span>
#include <vector>

#include "codec/profile/predictor.h"

namespace kvtrie {

// This describes one way in which a model may have applied RoPE to a head of K.
struct RotaryEmbedding {
  uint32_t head = 0;
  uint32_t first = 0;           // the first channel of a head that RoPE rotates
  std::vector<double> radians;  // by pair, for each position
};

// Returns each pair's angle for one position, which is base^(-2 * pair / channels) radians.
std::vector<double> rope_radians(double base, uint32_t channels);

// Returns the RoPEs of well-known models that fit this width, for when there is no model to ask.
// `heads` may be 0.
std::vector<RotaryEmbedding> common_ropes(uint32_t width, uint32_t heads);

// A sample is rows of one plane, as they are stored.
struct PlaneSample {
  float* values;
  size_t stride;
  uint32_t width;
  std::span<const uint32_t> positions;  // one for each row
  bool transformed;                     // if its heads are of a size that llama.cpp transforms
};

Frame value_frame(uint32_t width, uint32_t head);

// Tries each of `ropes` in either pairing, and no RoPE, and returns the frame that leaves the rows
// the least spread about their mean. No table of architectures is needed, and a layer without RoPE
// is noticed.
Frame choose_key_frame(const PlaneSample& sample, std::span<const RotaryEmbedding> ropes);

// Makes the sample's values natural, in place, and puts them into the order of places.
void make_natural(const Frame& frame, const PlaneSample& sample);

}  // namespace kvtrie
