#pragma once

#include "codec/kernels/targets.h"
#include "codec/profile/predictor.h"

namespace kvtrie {

// Keeps the latest tiles of features of every row of a segment, and multiplies them by a
// predictor's weights, as words or as bytes. Tiles are counted through the section.
class FeatureRing {
 public:
  void begin_segment(const Predictor& predictor, size_t rows, const Kernels& kernels);
  // The plane must outlive the calls below. The tiles of a strip may be remembered again, until the
  // sums of the next strip are asked for.
  void begin_plane(const PlanePredictor& plane, size_t first_tile, size_t strip_tiles);

  // Returns the sums for a tile of the plane, kRowSums apart. They must be asked for in order.
  const int32_t* sums_of(size_t tile);
  // Keeps a tile of the plane, which is the first of each row of `values`.
  void remember(size_t tile, const float* values, StripShape shape);

 private:
  size_t first_input(size_t tile) const { return first_tile_ + tile - plane_->depths[tile]; }
  // Starts the sums of the tiles from `first` on, as many as a product takes, with the inputs that
  // they all have.
  void begin_sums(size_t first);
  // These add the inputs from `begin` up to `end` to the sums of `outputs` tiles from `first` on.
  void add_inputs(size_t begin, size_t end, size_t first, size_t outputs);
  template <class Feature, class Weight>
  void add_products(size_t begin, size_t end, size_t first, size_t outputs,
                    const std::vector<const Feature*>& rows, const Weight* weights,
                    void (*add)(const Product<Feature, Weight>&, int32_t*) noexcept);

  const Kernels* kernels_ = nullptr;
  size_t rows_ = 0;
  size_t ring_tiles_ = 0;
  size_t stride_ = 0;
  const PlanePredictor* plane_ = nullptr;
  size_t first_tile_ = 0;
  size_t strip_tiles_ = 0;
  std::vector<size_t> starts_;  // of the weights of each of the plane's tiles

  // With bytes, `words_` has only the tile that is being narrowed.
  AlignedVector<int16_t> words_;
  AlignedVector<uint8_t> bytes_;
  std::vector<std::vector<Excess>> excesses_;  // by tile of the ring
  std::vector<Excess> found_;
  // These point to the rows, in whole gangs and one more.
  std::vector<const int16_t*> word_rows_;
  std::vector<const uint8_t*> byte_rows_;

  AlignedVector<int32_t> sums_;
  // These are the tiles that `begin_sums` has started, and the inputs that it has added.
  size_t sums_begin_ = 0;
  size_t sums_end_ = 0;
  size_t shared_begin_ = 0;
  size_t shared_end_ = 0;
};

}  // namespace kvtrie
