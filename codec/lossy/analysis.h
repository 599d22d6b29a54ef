#pragma once

#include "codec/lossy/synthesis.h"

namespace kvtrie {

// Takes all the rows of a block from weighted values to coefficients. Most rows will end long
// before the basis does, so each is analysed only to a **depth**, which counts tiles and may grow.
// After the block's rows comes one more, their mean.
class Analysis {
 public:
  explicit Analysis(const Kernels& kernels) : kernels_(kernels) {}

  // Returns room for the weighted rows, in whole gangs and `stride()` apart.
  float* begin(const LoadedBasis& basis, size_t rows);
  size_t stride() const { return stride_; }
  // Takes them, once they are filled in.
  void load();

  // Brings each row to at least its depth, but for the tiles of the residual.
  void deepen(std::span<const uint32_t> depths);
  // Fills in those for the rows that have grown deeper. They are whatever the matrices do not give
  // back, so they also mend their rounded weights. With the levels of the rows' steps, they mend a
  // quick block's rounding too, as long as those levels stay.
  void find_residual(Synthesis& synthesis, std::span<const int8_t> quick_levels);

  size_t rows() const { return depths_.size(); }
  uint32_t depth(size_t row) const { return depths_[row]; }
  std::span<float> row(size_t index) const {
    return values_.subspan(index * stride_, depths_[index] * kTile);
  }
  // These return a row's squared length; how much of it no component so far has taken; and, once
  // its residual has been found, how much lies past its depth.
  float energy(size_t row) const { return energies_[row]; }
  float leftover(size_t row) const { return std::max(energies_[row] - taken_[row], 0.0F); }
  float unseen(size_t index) const;

 private:
  void load_row(size_t row, std::span<const uint32_t> place_tiles);
  // Computes up to kOutputsAtOnce tiles of a matrix's outputs for these rows.
  void multiply(size_t matrix, size_t output, std::span<const size_t> rows);
  void find_residual_of(std::span<const size_t> rows, Synthesis& synthesis,
                        std::span<const int8_t> quick_levels);

  const Kernels& kernels_;
  const LoadedBasis* basis_ = nullptr;
  const std::vector<TileMatrix>* inverses_ = nullptr;
  Wiring wiring_;
  size_t stride_ = 0;
  std::span<float> values_;  // A row's coefficients take the place of its weighted values.
  size_t feature_stride_ = 0;
  std::span<int16_t> features_;  // by row and position

  // These have an entry for each row.
  std::vector<uint32_t> depths_;
  std::vector<uint32_t> residual_depths_;  // at which its residual was found
  std::vector<int> exponents_;
  std::vector<float> energies_;
  std::vector<float> taken_;

  // These are in the order of the rows that are being multiplied.
  std::vector<const int16_t*> inputs_;
  std::vector<size_t> value_offsets_;
  std::vector<size_t> feature_offsets_;
  std::vector<float> sum_scales_;

  Scratch<float> value_store_;
  Scratch<int16_t> feature_store_;
  Scratch<float> synthesised_;
};

}  // namespace kvtrie
