#include "codec/entropy/side_streams.h"

#include <algorithm>

namespace kvtrie {
namespace {

size_t index_of(Stream stream) { return static_cast<size_t>(stream); }

// Calls visit(position in the stream, position in the rows) for each byte of one stream. The
// common strides are constants, so that the compiler vectorises them.
template <class Visit>
void for_each_byte(size_t units, Spread spread, uint32_t way, const Visit& visit) {
  const auto strided = [&](auto stride) {
    for (size_t unit = 0; unit < units; ++unit) visit(unit, unit * stride + way);
  };
  if (spread.taken == spread.ways) {
    if (spread.stride == 2) return strided(std::integral_constant<size_t, 2>());
    if (spread.stride == 4) return strided(std::integral_constant<size_t, 4>());
  }
  size_t next = 0;
  for (size_t unit = 0; unit < units; ++unit) {
    for (size_t i = way; i < spread.taken; i += spread.ways)
      visit(next++, unit * spread.stride + i);
  }
}

}  // namespace

void StreamWriter::clear() {
  for (Bytes& stream : streams_) stream.clear();
}

void StreamWriter::put(Stream stream, ByteView bytes) {
  ByteWriter(streams_[index_of(stream)]).bytes(bytes);
}

ByteSpan StreamWriter::extend(Stream stream, size_t size) {
  Bytes& bytes = streams_[index_of(stream)];
  bytes.resize(bytes.size() + size);
  return ByteSpan(bytes).last(size);
}

void StreamWriter::put_wide(Stream low, std::span<const uint16_t> values) {
  for (const uint16_t value : values) {
    streams_[index_of(low)].push_back(static_cast<uint8_t>(value));
    streams_[index_of(low) + 1].push_back(static_cast<uint8_t>(value >> 8));
  }
}

void StreamWriter::spread(ByteView rows, Spread spread) {
  if (spread.stride == 1) return put(Stream::kByte0, rows);
  const size_t units = rows.size() / spread.stride;
  for (uint32_t way = 0; way < spread.ways; ++way) {
    uint8_t* const to = extend(static_cast<Stream>(way), units * spread.taken / spread.ways).data();
    const uint8_t* const from = rows.data();
    for_each_byte(units, spread, way, [=](size_t i, size_t at) { to[i] = from[at]; });
  }
}

void StreamWriter::write(ByteWriter& out, Packing packing) const {
  uint32_t present = 0;
  for (size_t i = 0; i < kStreamCount; ++i) present |= streams_[i].empty() ? 0 : 1U << i;
  out.varint(present);
  for (const Bytes& stream : streams_) {
    if (!stream.empty()) write_packed(stream, out, packing);
  }
}

void StreamReader::open(ByteReader& in, size_t most_bytes) {
  const uint32_t present = in.bounded((1U << kStreamCount) - 1, "set of streams");
  streams_.clear();
  for (size_t i = 0; i < kStreamCount; ++i) {
    const ByteView bytes =
        (present >> i & 1) != 0 ? read_packed(in, most_bytes, scratch_[i]) : ByteView();
    most_bytes -= bytes.size();
    streams_.emplace_back(bytes, "a block's stream");
  }
}

ByteView StreamReader::take(Stream stream, size_t size) {
  return streams_[index_of(stream)].bytes(size);
}

void StreamReader::take_signed(Stream stream, size_t count, std::vector<int8_t>& values) {
  const ByteView bytes = take(stream, count);
  values.assign(bytes.begin(), bytes.end());
}

void StreamReader::take_wide(Stream low, std::span<uint16_t> values) {
  const ByteView lows = take(low, values.size());
  const ByteView highs = streams_[index_of(low) + 1].bytes(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<uint16_t>(lows[i] | highs[i] << 8);
  }
}

void StreamReader::unspread(ByteSpan rows, Spread spread) {
  const size_t units = rows.size() / spread.stride;
  if (spread.stride == 1) {
    std::ranges::copy(take(Stream::kByte0, units), rows.begin());
    return;
  }
  if (spread.stride == 2 && spread.taken == 2) {
    // Both bytes are stored at once, since stores of every other byte cannot be vectorised.
    const uint8_t* const lows = streams_[0].bytes(units).data();
    const uint8_t* const highs = streams_[1].bytes(units).data();
    uint8_t* const to = rows.data();
    for (size_t i = 0; i < units; ++i) {
      to[2 * i] = lows[i];
      to[2 * i + 1] = highs[i];
    }
    return;
  }
  for (uint32_t way = 0; way < spread.ways; ++way) {
    const uint8_t* const from = streams_[way].bytes(units * spread.taken / spread.ways).data();
    uint8_t* const to = rows.data();
    for_each_byte(units, spread, way, [=](size_t i, size_t at) { to[at] = from[i]; });
  }
}

void StreamReader::finish() const {
  for (const ByteReader& stream : streams_) stream.finish();
}

}  // namespace kvtrie
