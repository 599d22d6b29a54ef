#pragma once

#include <string>
#include <string_view>

#include "codec/bytes.h"
#include "codec/error.h"

namespace kvtrie {

// All stored bytes are parsed through this bounds-checked reader (spec, "Conventions").
class ByteReader {
 public:
  // `what` names the structure in error messages, and must outlive the reader.
  ByteReader(ByteView bytes, std::string_view what) : rest_(bytes), what_(what) {}

  ByteView bytes(uint64_t size) {
    if (size > rest_.size()) corrupt("it ends too early");
    const ByteView taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  uint8_t u8() { return bytes(1)[0]; }
  uint16_t u16() { return load<uint16_t>(bytes(2).data()); }
  uint32_t u32() { return load<uint32_t>(bytes(4).data()); }
  uint64_t u64() { return load<uint64_t>(bytes(8).data()); }

  uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      const uint64_t byte = u8();
      if (shift == 63 && byte > 1) corrupt("a number has more than 64 bits");
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
  }

  int64_t signed_varint() {
    const uint64_t folded = varint();
    return static_cast<int64_t>((folded >> 1) ^ (0 - (folded & 1)));
  }

  // Reads a varint as the type of `most`, and throws if it exceeds `most`.
  template <class Number>
  Number bounded(Number most, std::string_view field) {
    const uint64_t value = varint();
    if (value > static_cast<uint64_t>(most)) corrupt(fmt::format("its {} is out of range", field));
    return static_cast<Number>(value);
  }

  // Reads the length of a list whose items take at least `item_bytes` each. It throws unless they
  // fit in the remaining bytes, so the length is safe to allocate.
  size_t count(size_t item_bytes, std::string_view field) {
    return bounded(rest_.size() / item_bytes, field);
  }

  std::string text(size_t most_bytes, std::string_view field) {
    return std::string(text_of(bytes(bounded(most_bytes, field))));
  }

  ByteView rest() { return bytes(rest_.size()); }
  size_t remaining() const { return rest_.size(); }

  void finish() const {
    if (!rest_.empty()) corrupt("it has trailing bytes");
  }

  [[noreturn]] void corrupt(std::string_view why) const {
    fail(ErrorKind::kCorrupt, "{} is malformed: {}", what_, why);
  }

 private:
  ByteView rest_;
  std::string_view what_;
};

}  // namespace kvtrie
