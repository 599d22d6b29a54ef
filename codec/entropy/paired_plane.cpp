#include "codec/entropy/paired_plane.h"

#include <bit>

namespace kvtrie {
namespace {

void split(const uint8_t* __restrict plane, size_t pairs, uint8_t* __restrict lows,
           uint8_t* __restrict middles, uint8_t* __restrict tops) {
  for (size_t i = 0; i < pairs; ++i) {
    const uint16_t a = std::rotl(load<uint16_t>(plane + 2 * i), 1);
    const uint16_t b = std::rotl(load<uint16_t>(plane + 2 * (pairs + i)), 1);
    lows[i] = static_cast<uint8_t>(a);
    lows[pairs + i] = static_cast<uint8_t>(b);
    middles[i] = static_cast<uint8_t>((a >> 8 & 15) | (b >> 4 & 0xf0));
    tops[i] = static_cast<uint8_t>(a >> 12 | (b >> 8 & 0xf0));
  }
}

// In bytes throughout, which compilers vectorise best.
void join(const uint8_t* __restrict lows, const uint8_t* __restrict middles,
          const uint8_t* __restrict tops, size_t pairs, uint8_t* __restrict first,
          uint8_t* __restrict second) {
  const auto put = [](uint8_t low, uint8_t high, uint8_t* to) {
    to[0] = static_cast<uint8_t>(low >> 1 | high << 7);
    to[1] = static_cast<uint8_t>(high >> 1 | low << 7);
  };
  for (size_t i = 0; i < pairs; ++i) {
    put(lows[i], static_cast<uint8_t>((middles[i] & 15) | tops[i] << 4), first + 2 * i);
    put(lows[pairs + i], static_cast<uint8_t>(middles[i] >> 4 | (tops[i] & 0xf0)), second + 2 * i);
  }
}

}  // namespace

void write_paired(ByteView plane, StreamWriter& out) {
  const size_t pairs = plane.size() / 4;
  split(plane.data(), pairs, out.extend(Stream::kByte0, 2 * pairs).data(),
        out.extend(Stream::kByte1, pairs).data(), out.extend(Stream::kByte2, pairs).data());
}

void read_paired(StreamReader& in, ByteSpan plane) {
  const size_t pairs = plane.size() / 4;
  join(in.take(Stream::kByte0, 2 * pairs).data(), in.take(Stream::kByte1, pairs).data(),
       in.take(Stream::kByte2, pairs).data(), pairs, plane.data(), &plane[2 * pairs]);
}

}  // namespace kvtrie
