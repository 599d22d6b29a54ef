#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "codec/element_type.h"
#include "codec/half.h"

namespace kvtrie {

// The range coder codes the floats of these formats (spec, "The range coder"). It takes each as a
// 16-bit pattern, with the sign in bit 15 and the exponent and mantissa in the lowest bits.
enum class Precision : uint8_t { kF16, kBf16, kE4m3, kE5m2 };

namespace detail {
struct PrecisionTraits {
  int mantissa_bits;
  int exponent_bias;
  int finest_grid;
};
// The finest grid is the step between subnormals. That of bf16 is cut off at 2^-40, which keeps the
// coder's intermediate results inside 32 bits.
inline constexpr std::array<PrecisionTraits, 4> kPrecisionTraits{
    {{10, 15, -24}, {7, 127, -40}, {3, 7, -9}, {2, 15, -16}}};
}  // namespace detail

constexpr int mantissa_bits(Precision precision) {
  return detail::kPrecisionTraits[static_cast<size_t>(precision)].mantissa_bits;
}
constexpr int exponent_bias(Precision precision) {
  return detail::kPrecisionTraits[static_cast<size_t>(precision)].exponent_bias;
}
constexpr int finest_grid(Precision precision) {
  return detail::kPrecisionTraits[static_cast<size_t>(precision)].finest_grid;
}

// Returns the format in which a plane of this type is range-coded. The high half of an f32 is a
// bf16, and quantised codes pass for f16 subnormals.
constexpr Precision precision_of(ElementType type) {
  if (type == ElementType::kF32 || type == ElementType::kBf16) return Precision::kBf16;
  if (type == ElementType::kF8E4m3) return Precision::kE4m3;
  return type == ElementType::kF8E5m2 ? Precision::kE5m2 : Precision::kF16;
}

// This class reads the bytes of one of OCP's two 8-bit float formats (spec, "FP8 planes").
class Fp8Format {
 public:
  // E4M3 gives up only its highest size, to NaN. E5M2 gives up its highest exponent, as IEEE does.
  constexpr explicit Fp8Format(Precision precision)
      : shift_(23 - mantissa_bits(precision)),
        least_normal_(1 << mantissa_bits(precision)),
        largest_finite_(precision == Precision::kE4m3 ? 0x7e : 0x7b),
        rebias_((127 - exponent_bias(precision)) << 23),
        subnormal_step_(power_of_two(finest_grid(precision))) {}

  static constexpr uint16_t pattern_of(uint8_t byte) {
    return static_cast<uint16_t>((byte & 0x80) << 8 | (byte & 0x7f));
  }
  static constexpr uint8_t byte_of(uint16_t pattern) {
    return static_cast<uint8_t>((pattern >> 8 & 0x80) | (pattern & 0x7f));
  }

  // Returns the byte's value, or 0 if that is not finite. A bf16 holds the result exactly.
  float tamed_value(uint8_t byte) const {
    const int32_t size = byte & 0x7f;
    const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(size) * subnormal_step_);
    const int32_t is_subnormal = size < least_normal_ ? -1 : 0;
    const int32_t bits =
        (subnormal & is_subnormal) | (((size << shift_) + rebias_) & ~is_subnormal);
    const uint32_t sign = uint32_t{byte & 0x80U} << 24;
    return std::bit_cast<float>(size > largest_finite_ ? 0U : sign | static_cast<uint32_t>(bits));
  }

  // Returns the byte's value, which may be an infinity or a NaN.
  float value(uint8_t byte) const {
    constexpr uint32_t kE5m2Infinity = 0x7c;
    const uint32_t size = byte & 0x7fU;
    if (static_cast<int32_t>(size) <= largest_finite_) return tamed_value(byte);
    return std::bit_cast<float>(uint32_t{byte & 0x80U} << 24 |
                                (size == kE5m2Infinity ? 0x7f800000U : 0x7fc00000U));
  }

 private:
  int32_t shift_;
  int32_t least_normal_;
  int32_t largest_finite_;
  int32_t rebias_;
  float subnormal_step_;
};

}  // namespace kvtrie
