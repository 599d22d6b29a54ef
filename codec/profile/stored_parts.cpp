#include "codec/profile/stored_parts.h"

#include <cmath>

#include "codec/kernels/targets.h"

namespace kvtrie {

void write_frame(const Frame& frame, ByteWriter& out) {
  out.varint(frame.period());
  out.varint(frame.hadamard);
  out.bytes(bytes_of(frame.order));
  out.bytes(bytes_of(frame.turns));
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

void read_factors(ByteReader& in, size_t count, std::vector<float>& factors) {
  read_array(in, count, factors);
  if (!std::ranges::all_of(factors, [](float x) { return std::fabs(x) <= kLargestFitted; }))
    in.corrupt("a mean or a scale is out of range");
}

void write_weights(std::span<const int16_t> weights, Packing high_bytes, ByteWriter& out,
                   Packing low_bytes) {
  Bytes part(weights.size());
  std::ranges::transform(weights, part.begin(),
                         [](int16_t weight) { return static_cast<uint8_t>(weight); });
  write_packed(part, out, low_bytes);
  std::ranges::transform(weights, part.begin(),
                         [](int16_t weight) { return static_cast<uint8_t>((weight + 128) >> 8); });
  write_packed(part, out, high_bytes);
}

ByteView skip_weights(ByteReader& in) {
  const ByteView lows = skip_packed(in);
  return {lows.data(), lows.size() + skip_packed(in).size()};
}

WeightBytes read_weight_bytes(ByteView stored, size_t count) {
  ByteReader in(stored, "a profile");
  thread_local std::array<Scratch<uint8_t>, 2> scratch;
  const ByteView lows = read_packed(in, count, scratch[0]);
  const ByteView highs = read_packed(in, count, scratch[1]);
  if (lows.size() != count || highs.size() != count) in.corrupt("it has too few weights");
  return {.lows = lows, .highs = highs};
}

void read_weights(ByteView stored, size_t count, AlignedVector<int16_t>& weights, uint8_t scale) {
  const auto [lows, highs] = read_weight_bytes(stored, count);
  weights.resize(count);
  default_kernels().transform.join_weights(lows.data(), highs.data(), count, scale, weights.data());
}

}  // namespace kvtrie
