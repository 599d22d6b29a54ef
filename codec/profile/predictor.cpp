#include "codec/profile/predictor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codec/entropy/packed_bytes.h"
#include "codec/kernels/predictor.h"

namespace kvtrie {
namespace {

template <class Number>
void read_array(ByteReader& in, size_t count, std::vector<Number>& numbers) {
  const ByteView bytes = in.bytes(count * sizeof(Number));
  numbers.resize(count);
  std::ranges::copy(bytes, writable_bytes_of(numbers).begin());
}

Frame read_frame(ByteReader& in, uint32_t width) {
  Frame frame;
  const uint32_t period = in.bounded(kMaxPeriod, "period");
  if (period == 0 || period % kTile != 0 || width % period != 0)
    in.corrupt("a period does not fit its plane");
  frame.hadamard = in.bounded(period, "transform");
  if (!std::has_single_bit(frame.hadamard) || period % frame.hadamard != 0)
    in.corrupt("a transform does not fit its period");
  read_array(in, period, frame.order);
  std::vector<bool> seen(period);
  for (const uint16_t channel : frame.order) {
    if (channel >= period || seen[channel]) in.corrupt("an order of channels is no permutation");
    seen[channel] = true;
  }
  read_array(in, period / 2, frame.turns);
  return frame;
}

// With these and the values bounded, no step of a prediction can overflow or make a NaN.
void read_factors(ByteReader& in, size_t count, std::vector<float>& factors) {
  read_array(in, count, factors);
  if (!std::ranges::all_of(factors, [](float x) { return std::fabs(x) <= kLargestFitted; }))
    in.corrupt("a mean or a scale is out of range");
}

void read_weights(ByteReader& in, size_t count, std::vector<int16_t>& weights) {
  thread_local std::array<Scratch<uint8_t>, 2> scratch;
  const ByteView lows = read_packed(in, count, scratch[0]);
  const ByteView highs = read_packed(in, count, scratch[1]);
  if (lows.size() != count || highs.size() != count) in.corrupt("it has too few weights");
  weights.resize(count);
  std::ranges::transform(lows, highs, weights.begin(), [](uint8_t low, uint8_t high) {
    return static_cast<int16_t>(static_cast<int8_t>(low) + (high << 8));
  });
}

}  // namespace

void write_plane_predictor(const PlanePredictor& plane, ByteWriter& out) {
  out.varint(plane.frame.period());
  out.varint(plane.frame.hadamard);
  for (const ByteView array :
       {bytes_of(plane.frame.order), bytes_of(plane.frame.turns), bytes_of(plane.means),
        bytes_of(plane.feature_scales), bytes_of(plane.sum_scales), bytes_of(plane.levels)}) {
    out.bytes(array);
  }
  for (const uint32_t depth : plane.depths) out.varint(depth);
  Bytes part(plane.weights.size());
  std::ranges::transform(plane.weights, part.begin(),
                         [](int16_t weight) { return static_cast<uint8_t>(weight); });
  write_packed(part, out, Packing::kCounts);
  std::ranges::transform(plane.weights, part.begin(),
                         [](int16_t weight) { return static_cast<uint8_t>((weight + 128) >> 8); });
  write_packed(part, out);
}

Predictor read_predictor(ByteView bytes, std::span<const uint32_t> widths) {
  ByteReader in(bytes, "a profile");
  Predictor predictor;
  uint32_t tiles_before = 0;
  size_t weights = 0;
  for (const uint32_t width : widths) {
    if (width == 0 || width > kMaxPredictedWidth) in.corrupt("a width is out of range");
    PlanePredictor& plane = predictor.emplace_back();
    plane.frame = read_frame(in, width);
    for (auto* const factors : {&plane.means, &plane.feature_scales, &plane.sum_scales})
      read_factors(in, width, *factors);
    read_array(in, width, plane.levels);
    plane.depths.resize(width / kTile);
    for (uint32_t& depth : plane.depths)
      depth = in.bounded(std::min(tiles_before++, kMaxDepthTiles), "depth");
    const size_t count = kTileWeights * std::reduce(plane.depths.begin(), plane.depths.end());
    weights += count;
    if (weights > kMaxPredictorWeights) in.corrupt("it has too many weights");
    read_weights(in, count, plane.weights);
  }
  in.finish();
  return predictor;
}

}  // namespace kvtrie
