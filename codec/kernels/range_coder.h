#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "codec/precision.h"

namespace kvtrie {

// The range coder is interleaved rANS over rows of floats of up to 16 bits (spec, "The range
// coder"). Channel c uses lane c modulo kLanes, on every CPU.
constexpr size_t kLanes = 64;
constexpr uint32_t kLowestState = 1U << 16;

// These bounds keep every intermediate result of the coder inside 32 bits.
constexpr float kLargestPrediction = 0x1p40F;
constexpr int kLowestRowLevel = -64;
constexpr int kHighestRowLevel = 32;
// Returns the exponent field, less one, of a value that fills all 16 bits below a grid of 1.
constexpr int field_at_unit_grid(Precision precision) {
  return mantissa_bits(precision) + exponent_bias(precision) - 17;
}
constexpr int kMagnitudeBits = 28;

// A forecast is what is known of a row before it is coded. The scale of channel c is 2^((levels[c]
// + row_level) / 4), and that sum lies between -500 and 127 + kHighestRowLevel.
struct RowForecast {
  Precision precision;
  size_t width;  // a multiple of kChannelMultiple
  const float* predictions;
  const int32_t* levels;
  int32_t row_level;
};

using LaneStates = std::array<uint32_t, kLanes>;

// rANS is a stack: rows are encoded last to first, and words are read from the end.
struct RangeEncoder {
  alignas(64) LaneStates states;
  uint16_t* next_word;  // room for 2 words a value, and kLanes more
};

struct RangeDecoder {
  alignas(64) LaneStates states;
  const uint8_t* words;  // followed by 32 or more readable bytes
  ptrdiff_t words_left;  // negative once a malformed block has asked for too many
};

struct RangeKernels {
  void (*encode_row)(const RowForecast&, const uint8_t* patterns, RangeEncoder&) noexcept;
  void (*decode_row)(const RowForecast&, RangeDecoder&, uint8_t* patterns) noexcept;
};

RangeKernels scalar_range_kernels();
RangeKernels simd_range_kernels();

}  // namespace kvtrie
