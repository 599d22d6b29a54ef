#pragma once

#include <string_view>

#include "codec/bytes.h"

namespace kvtrie {

// Appends to a buffer what ByteReader reads.
class ByteWriter {
 public:
  explicit ByteWriter(Bytes& out) : out_(out) {}

  void bytes(ByteView bytes) { out_.insert(out_.end(), bytes.begin(), bytes.end()); }
  void u8(uint8_t value) { out_.push_back(value); }
  void u16(uint16_t value) { fixed(value); }
  void u32(uint32_t value) { fixed(value); }
  void u64(uint64_t value) { fixed(value); }

  void varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) u8(static_cast<uint8_t>(value | 0x80));
    u8(static_cast<uint8_t>(value));
  }

  void signed_varint(int64_t value) {
    varint((static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63));
  }

  void text(std::string_view text) {
    varint(text.size());
    bytes(bytes_of(text));
  }

  size_t size() const { return out_.size(); }

 private:
  template <class Number>
  void fixed(Number value) {
    out_.resize(out_.size() + sizeof value);
    store(value, out_.data() + out_.size() - sizeof value);
  }

  Bytes& out_;
};

}  // namespace kvtrie
