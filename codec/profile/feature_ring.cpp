#include "codec/profile/feature_ring.h"

#include <algorithm>

namespace kvtrie {

void FeatureRing::begin_segment(const Predictor& predictor, size_t rows, const Kernels& kernels) {
  kernels_ = &kernels;
  rows_ = rows;
  ring_tiles_ = 1;
  for (const PlanePredictor& plane : predictor)
    ring_tiles_ = std::max<size_t>(ring_tiles_, std::ranges::max(plane.depths));
  const auto lay_out = [&]<class Feature>(AlignedVector<Feature>& features,
                                          std::vector<const Feature*>& starts) {
    stride_ = odd_stride<Feature>(ring_tiles_ * kTile);
    features.resize(rows * stride_);
    // The last row stands in for those after it.
    starts.resize(whole_gangs(rows) + kGangRows);
    for (size_t r = 0; r < starts.size(); ++r)
      starts[r] = &features[std::min(r, rows - 1) * stride_];
  };
  sums_.resize(whole_gangs(rows) * kRowSums);
  if (predictor.empty() || !predictor.front().has_bytes()) return lay_out(words_, word_rows_);
  lay_out(bytes_, byte_rows_);
  words_.resize(rows * kTile);
  found_.resize(rows * kTile);
  excesses_.resize(ring_tiles_);
}

void FeatureRing::begin_plane(const PlanePredictor& plane, size_t first_tile, size_t strip_tiles) {
  plane_ = &plane;
  first_tile_ = first_tile;
  strip_tiles_ = strip_tiles;
  sums_end_ = 0;
  starts_.assign(1, 0);
  for (const uint32_t depth : plane.depths)
    starts_.push_back(starts_.back() + depth * kTileWeights);
}

template <class Feature, class Weight>
void FeatureRing::add_products(size_t begin, size_t end, size_t first, size_t outputs,
                               const std::vector<const Feature*>& rows, const Weight* weights,
                               void (*add)(const Product<Feature, Weight>&, int32_t*) noexcept) {
  for (size_t input = begin; input < end;) {
    Product<Feature, Weight> product{.first_tile = input % ring_tiles_, .outputs = outputs};
    product.tiles = std::min(end - input, ring_tiles_ - product.first_tile);
    std::array<const Weight*, kOutputsAtOnce> next{};
    for (size_t i = 0, tile = first; i < outputs; ++i, ++tile) {
      const size_t skipped = input - first_input(tile);
      product.weights[i] = weights + starts_[tile] + skipped * kTileWeights;
      if (const size_t later = tile + kOutputsAtOnce;
          later < plane_->depths.size() && skipped + product.tiles <= plane_->depths[later])
        next[i] = weights + starts_[later] + skipped * kTileWeights;
    }
    for (size_t row = 0; row < rows_; row += kGangRows) {
      product.rows = &rows[row];
      product.upcoming = upcoming_part(next, product.tiles, row / kGangRows);
      add(product, &sums_[row * kRowSums + (first - sums_begin_) * kTile]);
    }
    input += product.tiles;
  }
}

void FeatureRing::add_inputs(size_t begin, size_t end, size_t first, size_t outputs) {
  const MatrixKernels& matrix = kernels_->matrix;
  if (!plane_->has_bytes())
    return add_products(begin, end, first, outputs, word_rows_, plane_->weights.data(),
                        matrix.add_words);
  add_products(begin, end, first, outputs, byte_rows_, plane_->byte_weights.data(),
               matrix.add_full_bytes);
}

void FeatureRing::begin_sums(size_t first) {
  // Within a strip, the earlier tiles' features are not yet those that the next strip needs.
  const size_t inside = first % strip_tiles_;
  const size_t outputs =
      std::min(kOutputsAtOnce, inside != 0 ? strip_tiles_ - inside : plane_->depths.size() - first);
  sums_begin_ = first;
  sums_end_ = first + outputs;
  std::array<int32_t, kRowSums> start{};
  for (size_t i = 0; i < outputs * kTile && plane_->has_bytes(); ++i)
    start[i] = -kernels_->matrix.feature_bias * plane_->weight_totals[first * kTile + i];
  for (size_t at = 0; at < sums_.size(); at += kRowSums) std::ranges::copy(start, &sums_[at]);
  shared_begin_ = 0;
  for (size_t tile = first; tile < first + outputs; ++tile)
    shared_begin_ = std::max(shared_begin_, first_input(tile));
  shared_end_ = first_tile_ + first;
  shared_begin_ = std::min(shared_begin_, shared_end_);
  add_inputs(shared_begin_, shared_end_, first, outputs);
}

const int32_t* FeatureRing::sums_of(size_t tile) {
  if (tile == sums_end_) begin_sums(tile);
  add_inputs(first_input(tile), shared_begin_, tile, 1);
  add_inputs(std::max(first_input(tile), shared_end_), first_tile_ + tile, tile, 1);
  int32_t* const sums = &sums_[(tile - sums_begin_) * kTile];
  for (size_t i = 0; i < plane_->depths[tile] && plane_->has_bytes(); ++i) {
    const std::vector<Excess>& excesses = excesses_[(first_input(tile) + i) % ring_tiles_];
    kernels_->matrix.add_excesses(excesses.data(), excesses.size(),
                                  &plane_->byte_weights[starts_[tile] + i * kTileWeights], sums);
  }
  return sums;
}

void FeatureRing::remember(size_t tile, const float* values, StripShape shape) {
  const TileScales scales{&plane_->means[tile * kTile], &plane_->feature_scales[tile * kTile]};
  const size_t place = (first_tile_ + tile) % ring_tiles_;
  if (!plane_->has_bytes())
    return kernels_->strip.make_features(values, scales, shape, &words_[place * kTile], stride_);
  kernels_->strip.make_features(values, scales, shape, words_.data(), kTile);
  const size_t count =
      kernels_->matrix.narrow_features(words_.data(), rows_, kernels_->matrix.feature_bias,
                                       &bytes_[place * kTile], stride_, found_.data());
  excesses_[place].assign(found_.data(), found_.data() + count);
}

}  // namespace kvtrie
