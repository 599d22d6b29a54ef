#pragma once

#include "codec/profile/feature_ring.h"
#include "codec/profile/strip_frame.h"

namespace kvtrie {

// Runs a predictor over one segment: it remembers the latest tiles of every row as features, and
// multiplies them by the weights. It must see all of the section's planes, in order, however their
// blocks are coded. The encoder and the decoder have one each.
class LayerHistory {
 public:
  // The predictor must outlive the segment.
  void begin_segment(const Predictor& predictor, size_t rows, RowOrigin origin,
                     const Kernels& kernels);

  // Moves on to the next plane, sets the frame to it, and returns its predictor. Throws if there is
  // none.
  const PlanePredictor& next_plane(const PlaneValues& plane);
  StripFrame& frame() { return frame_; }

  // These two take a plane's strips in order, as natural values.
  void predict(size_t strip, float* predictions);
  void remember(size_t strip, const float* values);

  // Remembers a plane that was coded by another method, since later planes are predicted from it.
  void pass_over(const PlaneValues& plane);

 private:
  const Predictor* predictor_ = nullptr;
  const Kernels* kernels_ = nullptr;
  StripFrame frame_;
  const PlanePredictor* plane_ = nullptr;
  size_t planes_seen_ = 0;
  size_t first_tile_ = 0;  // of this plane, in the section
  FeatureRing ring_;
  Scratch<uint16_t> patterns_;
  Scratch<float> values_;
};

}  // namespace kvtrie
