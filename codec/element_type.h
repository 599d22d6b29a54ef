#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace kvtrie {

// Spec, "Element types". The values are stored, and their order means nothing: code that must tell
// types apart asks for their traits.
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
  kF8E4m3,
  kF8E5m2,
};

enum class ElementKind : uint8_t {
  kOpaque,     // These are bytes or token ids, and nothing predicts them.
  kFloat,      // Each unit is one floating-point number.
  kQuantised,  // Each unit is a group of kGroupValues codes that begins with an f16 scale.
};

// This is the size of ggml's blocks in the types that a cache may have.
constexpr uint32_t kGroupValues = 32;
constexpr int32_t kNoGgmlId = -1;

struct ElementTraits {
  std::string_view name;
  ElementKind kind = ElementKind::kOpaque;
  uint32_t unit_bytes = 1;      // of one value, or of one group
  uint32_t scale_bytes = 0;     // at the start of a group
  uint32_t code_bits = 0;       // of one quantised value
  int32_t ggml_id = kNoGgmlId;  // A type has one if llama.cpp can keep a cache in it.
};

namespace detail {
inline constexpr auto kElementTraits = std::to_array<ElementTraits>({
    {"bytes", ElementKind::kOpaque, 1, 0, 0, kNoGgmlId},
    {"i32", ElementKind::kOpaque, 4, 0, 0, kNoGgmlId},
    {"f32", ElementKind::kFloat, 4, 0, 0, 0},
    {"f16", ElementKind::kFloat, 2, 0, 0, 1},
    {"bf16", ElementKind::kFloat, 2, 0, 0, 30},
    {"q8_0", ElementKind::kQuantised, 34, 2, 8, 8},
    {"q4_0", ElementKind::kQuantised, 18, 2, 4, 2},
    {"q4_1", ElementKind::kQuantised, 20, 4, 4, 3},
    {"q5_0", ElementKind::kQuantised, 22, 2, 5, 6},
    {"q5_1", ElementKind::kQuantised, 24, 4, 5, 7},
    {"iq4_nl", ElementKind::kQuantised, 18, 2, 4, 20},
    {"f8_e4m3", ElementKind::kFloat, 1, 0, 0, 43},
    {"f8_e5m2", ElementKind::kFloat, 1, 0, 0, kNoGgmlId},
});
}  // namespace detail

// Every type is here, at the index of its stored value.
inline constexpr auto kElementTypes = [] {
  std::array<ElementType, detail::kElementTraits.size()> types{};
  for (size_t i = 0; i < types.size(); ++i) types[i] = static_cast<ElementType>(i);
  return types;
}();

constexpr const ElementTraits& traits(ElementType type) {
  return detail::kElementTraits[static_cast<size_t>(type)];
}

// Returns whether the K and V of a cache can have this type.
constexpr bool is_numeric(ElementType type) { return traits(type).kind != ElementKind::kOpaque; }
constexpr bool is_float(ElementType type) { return traits(type).kind == ElementKind::kFloat; }
constexpr bool is_fp8(ElementType type) { return is_float(type) && traits(type).unit_bytes == 1; }
constexpr bool is_quantised(ElementType type) {
  return traits(type).kind == ElementKind::kQuantised;
}
// Returns whether its values have under 8 significant bits, so that rounding to it moves a value
// by several percent.
constexpr bool is_coarse(ElementType type) {
  return is_fp8(type) || (is_quantised(type) && traits(type).code_bits < 8);
}
constexpr bool is_llama_cache_type(ElementType type) { return traits(type).ggml_id != kNoGgmlId; }

constexpr uint64_t values_in(ElementType type, uint64_t size_bytes) {
  return size_bytes / traits(type).unit_bytes * (is_quantised(type) ? kGroupValues : 1);
}

}  // namespace kvtrie
