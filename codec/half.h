#pragma once

#include <bit>
#include <cstdint>

namespace kvtrie {

// These are the two 16-bit float formats.
enum class Half : uint8_t { kF16, kBf16 };

// Returns the pattern's value, which is exact but for the payload of a NaN.
inline float widen(Half half, uint16_t pattern) {
  if (half == Half::kBf16) return std::bit_cast<float>(uint32_t{pattern} << 16);
  const uint32_t sign = uint32_t{pattern & 0x8000U} << 16;
  const uint32_t magnitude = pattern & 0x7fffU;
  uint32_t bits = (magnitude << 13) + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
  if (magnitude < 0x400) bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

// The exponent must be from -126 to 127.
constexpr float power_of_two(int exponent) {
  return std::bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

}  // namespace kvtrie
