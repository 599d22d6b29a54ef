#pragma once

#include "codec/kernels/targets.h"
#include "codec/lossy/wiring.h"

namespace kvtrie {

// Takes all the rows of a block through a basis's matrices, from coefficients to **weighted**
// values, which only lack the heads' shapes (spec, "Synthesis"). Each weight is read once for a
// block.
class Synthesis {
 public:
  explicit Synthesis(const Kernels& kernels) : kernels_(kernels) {}

  // After `begin`, add that many rows, and call `join`, which applies the matrices that join
  // others.
  void begin(const LoadedBasis& basis, size_t rows, bool is_quick);
  // Coefficients that are left out at the row's end are 0. The others must outlive the calls below.
  void add_row(std::span<const float> coefficients, int8_t step_level);
  void join();

  // These two work on `tiles` tiles of places from `first` on. `values` has those of each row, one
  // row after another. It is quickest to ask for the places in order.
  void multiply(size_t first, size_t tiles, float* values);
  void add_residual(size_t first, size_t tiles, float* values) const;

 private:
  // This is what one row gives the current matrix. Its fine tiles are multiplied as words, and the
  // rest as bytes.
  struct Input {
    size_t row = 0;
    size_t tiles = 0;
    size_t fine_tiles = 0;
    int32_t byte_total = 0;
  };
  // These are the tiles that any row of a gang needs multiplied.
  struct Gang {
    size_t fine_tiles = 0;
    size_t first_byte_tile = 0;
    size_t byte_tiles = 0;
  };

  void load_inputs(size_t matrix);
  // Rows of like length go into one gang, and get zeros where only the others have features.
  void form_gangs(std::span<int16_t> words, std::span<int8_t> bytes);
  // Computes the current matrix's tiles of outputs from `first` up to `end`, for rows that are
  // `stride` apart and have each output at offset_of(it). Calls take(sums, targets, index of the
  // gang's first input).
  template <class Offset, class Take>
  void apply_matrix(size_t first, size_t end, size_t stride, const Offset& offset_of,
                    const Take& take);

  const Kernels& kernels_;
  const LoadedBasis* basis_ = nullptr;
  const std::vector<ByteMatrix>* byte_matrices_ = nullptr;  // It is null unless the block is quick.
  Wiring wiring_;
  std::vector<std::span<const float>> rows_;
  std::vector<float> scales_;          // from coefficients to features
  std::vector<size_t> longest_first_;  // the rows that reach the residual
  size_t feature_stride_ = 0;
  std::span<int16_t> features_;  // by row and slot

  // These describe the current matrix. The vectors after `inputs_` are in its order.
  size_t matrix_ = SIZE_MAX;
  std::vector<Input> inputs_;
  std::vector<const int16_t*> word_rows_;
  std::vector<const int8_t*> byte_rows_;
  std::vector<int32_t> byte_totals_;
  std::vector<float> sum_scales_;
  std::vector<size_t> row_offsets_;
  std::vector<Gang> gangs_;

  Scratch<int16_t> feature_store_;
  Scratch<int16_t> word_store_;
  Scratch<int8_t> byte_store_;
};

}  // namespace kvtrie
