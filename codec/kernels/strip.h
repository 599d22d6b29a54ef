#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/kernels/matrix.h"

namespace kvtrie {

// These kernels are the steps between a profile's matrix product and the range coder (spec,
// "Profiled blocks"). strip-inl.h holds their source, which is compiled for each target.

// A profiled block is decoded this many slots at a time.
constexpr size_t kBatchRows = 4;

// A strip's values are `slots` rows, one after another. Each has `width` values, in whole tiles.
struct StripShape {
  size_t slots;
  size_t width;
};

// These point to a mean and a scale for each place of a tile.
struct TileScales {
  const float* means;
  const float* scales;
};

constexpr float kUnitSurpriseWeight = 16;

// These are the inputs for adding the references' surprises to the first predictions. The arrays
// cover a whole strip, by slot.
struct StripMix {
  const float* first;
  const float* surprises;
  const uint16_t* references;  // two for each
  const int8_t* first_weights;
  const int8_t* second_weights;
};

struct StripKernels {
  // These two kernels work on the first tile of each row. The sums are laid out as a product's.
  void (*guess)(const int32_t* sums, TileScales, StripShape, float* guesses) noexcept;
  void (*make_features)(const float* values, TileScales, StripShape, int16_t* features,
                        size_t feature_stride) noexcept;
  void (*mix)(const StripMix&, size_t first_slot, StripShape, float* predictions) noexcept;
  // Rotates each pair of values as RoPE does, or back if `direction` is -1. The sines are negated
  // in the first place of each pair.
  void (*rotate_pairs)(const float* cosines, const float* sines, float direction, size_t count,
                       float* values) noexcept;
  // Applies the Hadamard transform to each run of `size` values, which is a power of two.
  void (*hadamard)(float* values, size_t count, size_t size) noexcept;
  // Gives each value its place's level plus its row's, and adds `nudge` to its prediction's bits.
  void (*forecast)(const int32_t* levels, const int8_t* row_levels, uint32_t nudge, StripShape,
                   float* predictions, int32_t* sums) noexcept;
  void (*subtract)(const float* a, const float* b, size_t count, float* differences) noexcept;
  int32_t (*dot)(const int16_t* a, const int16_t* b, size_t count) noexcept;
};

StripKernels scalar_strip_kernels();
StripKernels simd_strip_kernels();

}  // namespace kvtrie
