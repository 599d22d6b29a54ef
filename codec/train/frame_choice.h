#pragma once

#include <span>
#include <vector>

#include "codec/profile/predictor.h"

namespace kvtrie {

// A way in which a model may have turned a head of K.
struct Rope {
  uint32_t head = 0;
  uint32_t first = 0;           // the first channel of a head that is turned
  std::vector<double> radians;  // by pair, for each position
};

// Radians of base^(-2 * pair / channels).
std::vector<double> rope_radians(double base, uint32_t channels);

// Those of well-known models that fit, for when there is no model to ask. `heads` may be 0.
std::vector<Rope> common_ropes(uint32_t width, uint32_t heads);

// Rows of one plane, as they are stored.
struct PlaneSample {
  float* values;
  size_t stride;
  uint32_t width;
  std::span<const uint32_t> positions;  // one for each row
  bool transformed;                     // if its heads are of a size that llama.cpp transforms
};

Frame value_frame(uint32_t width, uint32_t head);

// Of the ropes in either pairing, and of none, the one that leaves the rows the least spread about
// their mean. No table of architectures is needed, and a layer without RoPE is noticed.
Frame choose_key_frame(const PlaneSample& sample, std::span<const Rope> ropes);

// In place, and into the order of places.
void make_natural(const Frame& frame, const PlaneSample& sample);

}  // namespace kvtrie
