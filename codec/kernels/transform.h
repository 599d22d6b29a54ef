#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/half.h"
#include "codec/kernels/matrix.h"

namespace kvtrie {

// These kernels are the steps around the lossy codec's matrix products (spec, "Synthesis").
// transform-inl.h holds their source, which is compiled for each target.

// The weights of a basis are fixed-point numbers with this many fractional bits.
constexpr int kWeightBits = 14;

// This says where the sums of a product go: each to its row's offset plus its tile's.
struct SumTargets {
  size_t rows;
  const size_t* row_offsets;
  size_t tiles;
  std::array<size_t, kOutputsAtOnce> tile_offsets;
};

// A row's **fine** tiles reach up to its last feature that is too large for a product of bytes.
struct FeatureSplit {
  size_t fine_tiles;
  int32_t total;  // of the later features
};

struct TransformKernels {
  // Copies the features after the fine tiles to their places in `bytes`.
  FeatureSplit (*split_features)(const int16_t* features, size_t tiles, int8_t* bytes) noexcept;
  void (*sums_to_features)(const int32_t* sums, const SumTargets&, int16_t* features) noexcept;
  void (*sums_to_values)(const int32_t* sums, const SumTargets&, const float* row_scales,
                         float* values) noexcept;
  void (*add)(float* values, const float* others, size_t count) noexcept;
  // Rounds each value to the nearest finite pattern.
  void (*narrow)(Half, const float* values, size_t count, uint8_t* patterns) noexcept;
  // Joins stored weights from their low and high bytes, and multiplies them by `scale`.
  void (*join_weights)(const uint8_t* lows, const uint8_t* highs, size_t count, int16_t scale,
                       int16_t* weights) noexcept;
  // Rounds all the weights of one tile of outputs to bytes, with a multiplier for each output.
  void (*round_weights)(const int16_t* weights, size_t tiles, uint8_t* bytes,
                        int32_t* multipliers) noexcept;
};

TransformKernels scalar_transform_kernels();
TransformKernels simd_transform_kernels();

}  // namespace kvtrie
