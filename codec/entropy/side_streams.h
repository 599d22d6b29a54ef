#pragma once

#include <array>
#include <vector>

#include "codec/entropy/packed_bytes.h"

namespace kvtrie {

// All that a block does not range-code, sorted by kind so that zstd gives each kind its own
// Huffman table (spec, "Streams").
enum class Stream : uint8_t {
  kByte0,
  kByte1,
  kByte2,
  kByte3,
  kDistanceLow,
  kDistanceHigh,
  kMeanLow,
  kMeanHigh,
  kChannelLevel,
  kPreviousGain,
  kReferenceGain,
  kRowLevel,
  kPreviousWeight,
  kReferenceWeight,
};
constexpr size_t kStreamCount = 14;

// Which bytes of a row are spread over the streams kByte0, kByte1...: the first `taken` of every
// `stride`, byte i going to stream i modulo `ways`.
struct Spread {
  uint32_t stride;
  uint32_t taken;
  uint32_t ways;
};

class StreamWriter {
 public:
  void clear();
  void put(Stream stream, ByteView bytes);
  // Room at the end of a stream, to be filled in.
  ByteSpan extend(Stream stream, size_t size);
  // The low bytes go to `low`, the high bytes to the stream after it.
  void put_wide(Stream low, std::span<const uint16_t> values);
  void spread(ByteView rows, Spread spread);
  void write(ByteWriter& out, Packing packing) const;

 private:
  std::array<Bytes, kStreamCount> streams_;
};

// Holds views of the bytes that it was opened on.
class StreamReader {
 public:
  void open(ByteReader& in, size_t most_bytes);
  ByteView take(Stream stream, size_t size);
  void take_signed(Stream stream, size_t count, std::vector<int8_t>& values);
  void take_wide(Stream low, std::span<uint16_t> values);
  void unspread(ByteSpan rows, Spread spread);
  void finish() const;

 private:
  std::vector<ByteReader> streams_;
  std::array<Scratch<uint8_t>, kStreamCount> scratch_;
};

}  // namespace kvtrie
