// This file judges whether two engines' rows for the same tokens are those of one model.
// tools/python/kvtrie/_row_agreement.py does the same for transformers, with the same limits.
#pragma once

#include <vector>

#include "codec/element_type.h"
#include "tools/formats/gguf/gguf_model.h"

namespace kvtrie {

// This holds each layer's K and then its V, each as tokens x heads x channels.
using FloatPlanes = std::vector<std::vector<float>>;

// This says how coarsely the weights or rows on either side were rounded.
enum class Coarseness : uint8_t { kFloat, kEightBits, kCoarse };
constexpr std::array kCoarsenessNames{"float", "8 bits", "coarse"};

Coarseness coarseness_of_weights(const GgufModel& model);
Coarseness coarseness_of_rows(ElementType type);

// Returns the RMS of the difference, divided by that of `truth`.
double relative_error(std::span<const float> values, std::span<const float> truth);

// These are relative RMS errors of the planes.
struct RowErrors {
  double mean = 0;
  double worst = 0;

  bool are_within(Coarseness coarseness) const;
};

RowErrors compare_rows(const FloatPlanes& rows, const FloatPlanes& truth);

// Returns the RMS angle, in radians, by which the pairs of channels in `keys` are turned from those
// in `truth`. Rounding averages out of that, and another RoPE does not. A head has `channels`, of
// which RoPE turns the first `turned`.
double rope_angle(std::span<const float> keys, std::span<const float> truth, size_t channels,
                  size_t turned);
// Returns the largest such angle that rounding explains.
double most_rope_angle(Coarseness coarseness, bool is_lossy);

}  // namespace kvtrie
