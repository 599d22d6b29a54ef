#pragma once

// These are the matrix products of predictors and bases (spec, "Profiled blocks" and "Synthesis").
// They multiply rows of **features** by tiles of weights, in integers that wrap, so no order of
// summing can change a result.

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvtrie {

constexpr size_t kTile = 16;
constexpr size_t kTileWeights = kTile * kTile;

// A product takes a **gang** of rows and up to four tiles of outputs. Their 24 sums fill the
// registers of AVX-512, and need fewer loads than the CPU can make meanwhile.
constexpr size_t kGangRows = 6;
constexpr size_t kOutputsAtOnce = 4;
// The sums of one row are this far from those of the next.
constexpr size_t kRowSums = kOutputsAtOnce * kTile;

constexpr size_t whole_gangs(size_t rows) { return (rows + kGangRows - 1) / kGangRows * kGangRows; }

// Returns a stride for rows of that size that is an odd number of cache lines, so that the rows of
// a gang do not evict one another.
template <class Number>
constexpr size_t odd_stride(size_t count) {
  constexpr size_t kInLine = 64 / sizeof(Number);
  return ((count + kInLine - 1) / kInLine | 1) * kInLine;
}

// Returns where a tile keeps the weight of one of its inputs for one of its outputs. A tile of
// 16-bit weights has its inputs in pairs, and a tile of bytes has them in fours.
template <size_t kTogether = 2>
constexpr size_t weight_index(size_t input, size_t output) {
  return input / kTogether * kTogether * kTile + kTogether * output + input % kTogether;
}

// A basis's weight of one byte is stored with this added, since x86 multiplies unsigned by signed
// bytes.
constexpr int32_t kWeightBias = 128;
constexpr int32_t kLargestByteWeight = 127;
// AVX2 adds two such products in 16 bits, which would saturate with larger features.
constexpr int32_t kLargestByteFeature = 63;

template <class Feature, class Weight>
struct Product {
  // These are the rows of the gang, and then as many that are only fetched into the cache.
  const Feature* const* rows;
  size_t first_tile;  // of the rows
  size_t tiles;
  size_t outputs;
  std::array<const Weight*, kOutputsAtOnce> weights;  // of the first tile, for each output
  // From here on, a cache line for each tile is fetched meanwhile.
  const Weight* upcoming;
};

using WordProduct = Product<int16_t, int16_t>;     // No feature is -32768.
using ByteProduct = Product<int8_t, uint8_t>;      // of a basis
using FullByteProduct = Product<uint8_t, int8_t>;  // of a predictor, with any bytes

// A predictor's feature may be too large for a byte. This is what the byte leaves of one.
struct Excess {
  uint16_t row;
  uint16_t input;  // in its tile
  int32_t value;
};

// Returns the part of the weights `next` that gang number `gang` should fetch, or null if the
// earlier gangs have fetched them all.
template <class Weight>
const Weight* upcoming_part(const std::array<const Weight*, kOutputsAtOnce>& next, size_t tiles,
                            size_t gang) {
  constexpr size_t kInLine = 64 / sizeof(Weight);
  constexpr size_t kLinesInTile = kTileWeights / kInLine;
  const Weight* const weights =
      gang / kLinesInTile < kOutputsAtOnce ? next[gang / kLinesInTile] : nullptr;
  return weights == nullptr ? nullptr : weights + gang % kLinesInTile * tiles * kInLine;
}

// A HeadProduct names whole gangs of rows of one head, and the upper triangular matrix that they
// are multiplied by.
struct HeadProduct {
  const float* rows;
  size_t stride;
  float* products;
  size_t product_stride;
  size_t count;
  const float* matrix;
  size_t head;
};

struct MatrixKernels {
  // Adds the product to `sums`.
  void (*add_words)(const WordProduct&, int32_t* sums) noexcept;
  // Sets `sums` to the product, times each output's multiplier. `row_totals` are the sums of each
  // row's features in these tiles.
  void (*multiply_bytes)(const ByteProduct&, const int32_t* row_totals, const int32_t* multipliers,
                         int32_t* sums) noexcept;
  // Each sum is taken from the first input on (spec, "Synthesis").
  void (*multiply_head)(const HeadProduct&) noexcept;

  // The rest is for predictors whose weights fit in bytes. It gives the sums that `add_words`
  // would, and is twice as fast or more on a target that `prefers_bytes`.
  bool prefers_bytes;
  // Each feature's byte has this added, which the product does not take off again.
  uint8_t feature_bias;
  // Turns a tile of features from each row into bytes, and lists their excesses, for which there
  // must be room. Returns how many there are.
  size_t (*narrow_features)(const int16_t* features, size_t rows, uint8_t bias, uint8_t* bytes,
                            size_t stride, Excess* excesses) noexcept;
  void (*add_full_bytes)(const FullByteProduct&, int32_t* sums) noexcept;
  // Adds the products of excesses and one tile of weights to the sums of all rows.
  void (*add_excesses)(const Excess* excesses, size_t count, const int8_t* weights,
                       int32_t* sums) noexcept;
};

MatrixKernels scalar_matrix_kernels();
MatrixKernels simd_matrix_kernels();
// Replaces the products that NEON has better instructions for. It exists only on AArch64.
void use_neon_products(MatrixKernels& kernels);

}  // namespace kvtrie
