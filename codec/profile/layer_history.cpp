#include "codec/profile/layer_history.h"

namespace kvtrie {

void LayerHistory::begin_segment(const Predictor& predictor, size_t rows, RowOrigin origin,
                                 const Kernels& kernels) {
  predictor_ = &predictor;
  kernels_ = &kernels;
  frame_.begin_segment(rows, origin, kernels);
  plane_ = nullptr;
  planes_seen_ = first_tile_ = 0;
  ring_.begin_segment(predictor, rows, kernels);
}

const PlanePredictor& LayerHistory::next_plane(const PlaneValues& plane) {
  if (planes_seen_ == predictor_->size() || (*predictor_)[planes_seen_].width() != plane.width())
    fail(ErrorKind::kCorrupt, "a block does not fit its profile");
  if (plane_ != nullptr) first_tile_ += plane_->depths.size();
  plane_ = &(*predictor_)[planes_seen_++];
  frame_.set_plane(plane_->frame, plane);
  ring_.begin_plane(*plane_, first_tile_, frame_.strip_width() / kTile);
  return *plane_;
}

void LayerHistory::predict(size_t strip, float* predictions) {
  const size_t tiles = frame_.strip_width() / kTile;
  for (size_t t = 0, tile = strip * tiles; t < tiles; ++t, ++tile, predictions += kTile) {
    kernels_->strip.guess(ring_.sums_of(tile),
                          {&plane_->means[tile * kTile], &plane_->sum_scales[tile * kTile]},
                          frame_.shape(), predictions);
    // The tiles of a transformed head are decoded together, so each stands in for itself till then.
    if (t + 1 < tiles) ring_.remember(tile, predictions, frame_.shape());
  }
}

void LayerHistory::remember(size_t strip, const float* values) {
  const size_t tiles = frame_.strip_width() / kTile;
  for (size_t t = 0; t < tiles; ++t)
    ring_.remember(strip * tiles + t, values + t * kTile, frame_.shape());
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
