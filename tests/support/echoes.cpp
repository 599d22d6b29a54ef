#include "tests/support/echoes.h"

namespace kvtrie::test {

PlaneShape plane_of(ElementType type, uint32_t width) {
  return {.type = type,
          .row_bytes = width / (is_quantised(type) ? kGroupValues : 1) * traits(type).unit_bytes};
}

void disturb(ElementType type, ByteSpan rows, uint64_t seed) {
  const size_t unit = traits(type).unit_bytes;
  const size_t first = is_quantised(type) ? unit - 16 : unit - std::min<size_t>(unit, 2);
  const size_t end = is_quantised(type) ? unit : first + 1;
  for (size_t at = 0; at < rows.size(); at += unit) {
    for (size_t i = first; i < end; ++i) rows[at + i] ^= next(seed) % 4 == 0 ? 1 : 0;
  }
}

Frame frame_of(uint16_t period, Turning turning) {
  Frame frame{.order = {}, .turns = {}, .hadamard = std::bit_floor<uint32_t>(period & -period)};
  for (uint16_t place = 0; place < period; ++place) {
    frame.order.push_back(turning == Turning::kHalves ? place / 2 + place % 2 * period / 2 : place);
    if (place % 2 == 0)
      frame.turns.push_back(turning == Turning::kNone ? 0 : 683565276U >> (place / 2 % 32));
  }
  return frame;
}

Predictor echo_predictor(size_t planes, uint32_t width, const Frame& frame) {
  constexpr int16_t kOne = 1 << 14;
  const uint32_t tiles = width / kTile;
  uint64_t state = 1;
  Predictor predictor;
  for (size_t p = 0; p < planes; ++p) {
    PlanePredictor plane{.frame = frame,
                         .means = std::vector(width, 0.25F),
                         .feature_scales = std::vector(width, 0x1p11F),
                         .sum_scales = std::vector(width, 0x1p-25F),
                         .levels = std::vector<int8_t>(width, p == 0 ? 0 : -30),
                         .depths = std::vector(tiles, p == 0 ? 0 : tiles),
                         .weights = AlignedVector<int16_t>(p == 0 ? 0 : width * width)};
    for (int16_t& weight : plane.weights) weight = static_cast<int16_t>(next(state) % 3 - 1);
    for (size_t first = 0; first < plane.weights.size(); first += tiles * kTileWeights) {
      for (size_t i = 0; i < kTile; ++i) plane.weights[first + weight_index(i, i)] = kOne;
    }
    predictor.push_back(std::move(plane));
  }
  return predictor;
}

Bytes stored_form(const Predictor& predictor) {
  Bytes bytes;
  ByteWriter out(bytes);
  for (const PlanePredictor& plane : predictor) write_plane_predictor(plane, out);
  return bytes;
}

}  // namespace kvtrie::test
