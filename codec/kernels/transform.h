#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/half.h"
#include "codec/kernels/matrix.h"

namespace kvtrie {

// These kernels are the steps between the lossy codec's matrix products (spec, "Synthesis").
// transform-inl.h holds their source, which is compiled for each target.

// The weights of a basis are fixed-point numbers with this many fractional bits.
constexpr int kWeightBits = 14;

struct TransformKernels {
  // Rounds each tile of a row, times `scale`, into its slot of a batch's features.
  void (*to_features)(const float* row, size_t tiles, float scale, const uint32_t* slots,
                      int16_t* features) noexcept;
  // These two kernels take the sums of one tile, ordered by batch, row and output.
  void (*sums_to_features)(const int32_t* sums, size_t batches, int16_t* features,
                           size_t batch_stride) noexcept;
  void (*sums_to_values)(const int32_t* sums, size_t rows, const float* scales, float* values,
                         const size_t* offsets) noexcept;
  void (*add)(float* values, const float* others, size_t count) noexcept;
  // Rounds each value to the nearest finite pattern.
  void (*narrow)(Half, const float* values, size_t count, uint8_t* patterns) noexcept;
};

TransformKernels scalar_transform_kernels();
TransformKernels simd_transform_kernels();

}  // namespace kvtrie
