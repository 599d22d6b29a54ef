#include "codec/profile/layer_history.h"

#include <algorithm>

namespace kvtrie {
namespace {

// The weights of this many tiles take half of a 32 KiB cache, where they stay while all batches
// pass.
constexpr size_t kTilesAtOnce = 32;

}  // namespace

void LayerHistory::begin_segment(const Predictor& predictor, size_t rows, RowOrigin origin,
                                 const Kernels& kernels) {
  predictor_ = &predictor;
  kernels_ = &kernels;
  frame_.begin_segment(rows, origin, kernels);
  plane_ = nullptr;
  planes_seen_ = first_tile_ = 0;
  batches_ = (rows + kBatchRows - 1) / kBatchRows;
  ring_tiles_ = 1;
  for (const PlanePredictor& plane : predictor)
    ring_tiles_ = std::max<size_t>(ring_tiles_, std::ranges::max(plane.depths));
  ring_tiles_ |= 1;  // else the batches of one tile would crowd into a few sets of the cache
  features_.resize(batches_ * batch_stride());
}

const PlanePredictor& LayerHistory::next_plane(const PlaneValues& plane) {
  if (planes_seen_ == predictor_->size() || (*predictor_)[planes_seen_].width() != plane.width())
    fail(ErrorKind::kCorrupt, "a block does not fit its profile");
  if (plane_ != nullptr) first_tile_ += plane_->depths.size();
  plane_ = &(*predictor_)[planes_seen_++];
  next_weights_ = plane_->weights.data();
  frame_.set_plane(plane_->frame, plane);
  return *plane_;
}

void LayerHistory::predict_tile(size_t tile, float* predictions) {
  sums_.assign(batches_ * kTileFeatures, 0);
  const size_t end = first_tile_ + tile;
  for (size_t input = end - plane_->depths[tile]; input < end;) {
    const size_t place = input % ring_tiles_;
    const size_t tiles = std::min({end - input, ring_tiles_ - place, kTilesAtOnce});
    kernels_->matrix.multiply_add({.features = &features_[place * kTileFeatures],
                                   .batch_stride = batch_stride(),
                                   .batches = batches_,
                                   .weights = next_weights_,
                                   .tiles = tiles},
                                  sums_.data());
    next_weights_ += tiles * kTileWeights;
    input += tiles;
  }
  kernels_->strip.guess(sums_.data(),
                        {&plane_->means[tile * kTile], &plane_->sum_scales[tile * kTile]},
                        frame_.shape(), predictions);
}

void LayerHistory::remember_tile(size_t tile, const float* values) {
  kernels_->strip.make_features(
      values, {&plane_->means[tile * kTile], &plane_->feature_scales[tile * kTile]}, frame_.shape(),
      &features_[(first_tile_ + tile) % ring_tiles_ * kTileFeatures], batch_stride());
}

void LayerHistory::predict(size_t strip, float* predictions) {
  const size_t tiles = frame_.strip_width() / kTile;
  for (size_t t = 0; t < tiles; ++t) {
    predict_tile(strip * tiles + t, predictions + t * kTile);
    // The tiles of a transformed head are decoded together, so each stands in for itself till then.
    if (t + 1 < tiles) remember_tile(strip * tiles + t, predictions + t * kTile);
  }
}

void LayerHistory::remember(size_t strip, const float* values) {
  const size_t tiles = frame_.strip_width() / kTile;
  for (size_t t = 0; t < tiles; ++t) remember_tile(strip * tiles + t, values + t * kTile);
}

void LayerHistory::pass_over(const PlaneValues& plane) {
  next_plane(plane);
  uint16_t* const patterns = patterns_.take(frame_.strip_values()).data();
  float* const values = values_.take(frame_.strip_values()).data();
  for (size_t strip = 0; strip < frame_.strips(); ++strip) {
    frame_.gather(strip, patterns);
    frame_.widen(frame_.whole(strip), patterns, values);
    frame_.to_natural(frame_.whole(strip), values);
    remember(strip, values);
  }
}

}  // namespace kvtrie
