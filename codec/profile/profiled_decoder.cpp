#include "codec/profile/profiled_decoder.h"

#include <algorithm>

namespace kvtrie {

void ProfiledDecoder::decode_plane(StreamReader& streams, RangeDecoder& coder,
                                   LayerHistory& history, const Kernels& kernels,
                                   PlaneValues& plane) {
  const PlanePredictor& predictor = history.next_plane(plane);
  StripFrame& frame = history.frame();
  model_.read(streams, plane.rows(), plane.width());
  model_.levels(predictor, frame, levels_);
  const size_t width = frame.strip_width();
  float* const first = floats_.take(3 * frame.strip_values()).data();
  float* const surprises = first + frame.strip_values();
  float* const values = surprises + frame.strip_values();  // each batch's predictions come first
  uint16_t* const patterns = patterns_.take(frame.strip_values()).data();
  const StripMix mix = model_.mix_of(references_, first, surprises);
  for (size_t strip = 0; strip < frame.strips(); ++strip) {
    history.predict(strip, first);
    model_.add_means(predictor, frame, strip, first);
    for (size_t slot = 0; slot < frame.slots(); slot += kBatchRows) {
      const Patch batch{
          .strip = strip, .first_slot = slot, .slots = std::min(kBatchRows, frame.slots() - slot)};
      const size_t at = slot * width;
      kernels.strip.mix(mix, slot, {.slots = batch.slots, .width = width}, values + at);
      frame.to_stored(batch, values + at);
      kernels.range.decode_row(
          frame.forecast(batch, values + at, &levels_[strip * width], model_.row_levels.data()),
          coder, reinterpret_cast<uint8_t*>(patterns + at));
      frame.widen(batch, patterns + at, values + at);
      frame.to_natural(batch, values + at);
      kernels.strip.subtract(values + at, first + at, batch.slots * width, surprises + at);
    }
    history.remember(strip, values);
    frame.scatter(strip, patterns, plane);
  }
}

}  // namespace kvtrie
