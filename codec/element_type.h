#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace kvtrie {

// Spec, "Element types". The values are stored.
enum class ElementType : uint8_t {
  kBytes,
  kI32,
  kF32,
  kF16,
  kBf16,
  kQ8,   // q8_0
  kQ40,  // q4_0
  kQ41,  // q4_1
  kQ50,  // q5_0
  kQ51,  // q5_1
  kIq4,  // iq4_nl
};
constexpr ElementType kLastElementType = ElementType::kIq4;

// Quantised types store their values in groups that begin with an f16 scale.
constexpr uint32_t kGroupValues = 32;

struct ElementTraits {
  std::string_view name;
  uint32_t unit_bytes;   // of one value, or of one group
  uint32_t scale_bytes;  // at the start of a group; 0 if the type is not quantised
  uint32_t code_bits;    // of one quantised value
};

namespace detail {
inline constexpr std::array<ElementTraits, 11> kElementTraits{{
    {"bytes", 1, 0, 0},
    {"i32", 4, 0, 0},
    {"f32", 4, 0, 0},
    {"f16", 2, 0, 0},
    {"bf16", 2, 0, 0},
    {"q8_0", 34, 2, 8},
    {"q4_0", 18, 2, 4},
    {"q4_1", 20, 4, 4},
    {"q5_0", 22, 2, 5},
    {"q5_1", 24, 4, 5},
    {"iq4_nl", 18, 2, 4},
}};
}  // namespace detail

constexpr const ElementTraits& traits(ElementType type) {
  return detail::kElementTraits[static_cast<size_t>(type)];
}

constexpr bool is_quantised(ElementType type) { return traits(type).scale_bytes != 0; }

constexpr uint64_t values_in(ElementType type, uint64_t size_bytes) {
  return size_bytes / traits(type).unit_bytes * (is_quantised(type) ? kGroupValues : 1);
}

}  // namespace kvtrie
