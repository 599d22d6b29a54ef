#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtrie {

// A profile's matrix product (spec, "Profiled blocks") works on batches of rows and tiles of
// channels. It is in integers that wrap, so no order of summing can change it.
constexpr size_t kBatchRows = 4;
constexpr size_t kTile = 16;
constexpr size_t kTileFeatures = kBatchRows * kTile;
constexpr size_t kTileWeights = kTile * kTile;

// Returns where a tile keeps the weight of one of its inputs for one of its outputs.
constexpr size_t weight_index(size_t input, size_t output) {
  return input / 2 * 2 * kTile + 2 * output + input % 2;
}

// With this many tiles of outputs at once, each feature that is loaded keeps AVX-512 busy.
constexpr size_t kOutputsAtOnce = 4;

struct TileProduct {
  const int16_t* features;  // by batch, tile, row and channel; never -32768
  size_t batch_stride;
  size_t batches;
  const int16_t* weights;  // by tile and weight_index
  size_t tiles;
  // To compute several tiles of outputs at once, give their number and how far apart their weights
  // and their sums lie.
  size_t outputs = 1;
  size_t weight_stride = 0;
  size_t sum_stride = 0;
};

// A HeadProduct names whole batches of rows of one head, and the upper triangular matrix that they
// are multiplied by.
struct HeadProduct {
  const float* rows;
  size_t stride;
  float* products;
  size_t product_stride;
  size_t batches;
  const float* matrix;
  size_t head;
};

struct MatrixKernels {
  // Adds the product to `sums`, which are ordered by batch, row and output.
  void (*multiply_add)(const TileProduct&, int32_t* sums) noexcept;
  // Each sum is taken from the first input on (spec, "Synthesis").
  void (*multiply_head)(const HeadProduct&) noexcept;
};

MatrixKernels scalar_matrix_kernels();
MatrixKernels simd_matrix_kernels();

}  // namespace kvtrie
