#pragma once

#include <algorithm>

#include "codec/entropy/packed_bytes.h"
#include "codec/profile/predictor.h"

namespace kvtrie {

// These functions store the parts that predictors and bases have in common. The readers take
// untrusted bytes.

template <class Number>
void read_array(ByteReader& in, size_t count, std::vector<Number>& numbers) {
  const ByteView bytes = in.bytes(count * sizeof(Number));
  numbers.resize(count);
  std::ranges::copy(bytes, writable_bytes_of(numbers).begin());
}

void write_frame(const Frame& frame, ByteWriter& out);
Frame read_frame(ByteReader& in, uint32_t width);

// Reads `count` floats, and checks their size. With these and the values bounded, no later step can
// overflow or make a NaN.
void read_factors(ByteReader& in, size_t count, std::vector<float>& factors);

void write_weights(std::span<const int16_t> weights, Packing high_bytes, ByteWriter& out,
                   Packing low_bytes = Packing::kCounts);
// Passes over some weights, and returns their stored form.
ByteView skip_weights(ByteReader& in);
struct WeightBytes {
  ByteView lows;
  ByteView highs;
};
// Returns that many weights' bytes, which are valid until this thread reads others.
WeightBytes read_weight_bytes(ByteView stored, size_t count);
// Each is multiplied by `scale`.
void read_weights(ByteView stored, size_t count, AlignedVector<int16_t>& weights,
                  uint8_t scale = 1);

}  // namespace kvtrie
