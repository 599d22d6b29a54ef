#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "codec/aligned.h"

namespace kvtrie {

static_assert(std::endian::native == std::endian::little, "kvtrie needs a little-endian CPU");

// A fuzzing build trusts every checksum and compresses nothing with zstd, so that the fuzzer's
// changes reach the fields behind them.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr bool kFuzzing = true;
#else
constexpr bool kFuzzing = false;
#endif

using Bytes = std::vector<uint8_t>;
using ByteView = std::span<const uint8_t>;
using ByteSpan = std::span<uint8_t>;

template <class Number>
Number load(const uint8_t* bytes) {
  Number value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class Number>
void store(Number value, uint8_t* bytes) {
  std::memcpy(bytes, &value, sizeof value);
}

// Returns the bytes of a contiguous range of numbers or characters.
template <class Range>
ByteView bytes_of(const Range& range) {
  return {reinterpret_cast<const uint8_t*>(std::data(range)),
          std::size(range) * sizeof(*std::data(range))};
}

template <class Range>
ByteSpan writable_bytes_of(Range& range) {
  return {reinterpret_cast<uint8_t*>(std::data(range)),
          std::size(range) * sizeof(*std::data(range))};
}

inline std::string_view text_of(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Scratch is working memory that is reused from block to block and never cleared.
template <class T>
class Scratch {
 public:
  // Returns room for `count` values. Whatever was taken before becomes invalid.
  std::span<T> take(size_t count) {
    if (!data_ || count > data_.get_deleter().capacity) {
      data_.reset();
      const size_t capacity = count + count / 8;
      data_ = {AlignedAllocator<T>().allocate(capacity), Free{capacity}};
    }
    return {data_.get(), count};
  }

 private:
  static_assert(std::is_trivial_v<T>);
  struct Free {
    size_t capacity;
    void operator()(T* data) const { AlignedAllocator<T>().deallocate(data, capacity); }
  };

  std::unique_ptr<T, Free> data_;
};

}  // namespace kvtrie
