#include "tools/formats/gguf/weight_types.h"

#include <algorithm>
#include <array>

#include "codec/bytes.h"
#include "codec/error.h"
#include "codec/half.h"
#include "codec/kernels/targets.h"
#include "codec/precision.h"

namespace kvtrie {
namespace {

// Plain numbers are taken in blocks too, since every row is a multiple of this long.
constexpr uint32_t kSmall = 32;
constexpr uint32_t kLarge = 256;
constexpr std::array<int8_t, 16> kUnevenLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};

float half_at(const uint8_t* bytes) { return widen(Half::kF16, load<uint16_t>(bytes)); }

// Returns field `i` of some fields of `kBits` bits. Each run of `kRun` bytes holds its first fields
// in its lowest bits, its next ones above them, and so on.
template <uint32_t kBits, uint32_t kRun>
int field(const uint8_t* bytes, uint32_t i) {
  constexpr uint32_t kInByte = 8 / kBits;
  return bytes[i / (kRun * kInByte) * kRun + i % kRun] >> (i / kRun % kInByte * kBits) &
         ((1 << kBits) - 1);
}

// `group(g)` gives the scale and the offset of each run of values.
template <uint32_t kValues, uint32_t kGroup, class Group, class Code>
void fill(float* values, const Group& group, const Code& code) {
  for (uint32_t first = 0; first < kValues; first += kGroup) {
    const GroupScale scale = group(first / kGroup);
    for (uint32_t i = first; i < first + kGroup; ++i)
      values[i] = scale.scale * static_cast<float>(code(i)) + scale.offset;
  }
}

GroupScale scaled(const uint8_t* scale, int times) {
  return {.scale = half_at(scale) * static_cast<float>(times), .offset = 0};
}

GroupScale lowered(const uint8_t* scales, int times, int minimum_times) {
  return {.scale = scaled(scales, times).scale, .offset = -scaled(scales + 2, minimum_times).scale};
}

void widen_f32(const uint8_t* block, float* values) { std::memcpy(values, block, 4 * kSmall); }

template <Half kHalf>
void widen_half(const uint8_t* block, float* values) {
  default_kernels().predictor.widen_tamed(kHalf, block, kSmall, values);
}

template <uint32_t kBits, bool kHasMinimum>
void widen_small(const uint8_t* block, float* values) {
  const uint8_t* const codes = block + (kHasMinimum ? 4 : 2);
  const GroupScale scale{.scale = half_at(block), .offset = kHasMinimum ? half_at(block + 2) : 0};
  fill<kSmall, kSmall / 2>(
      values, [&](uint32_t) { return scale; },
      [&](uint32_t i) -> int {
        if (kBits == 8) return static_cast<int8_t>(codes[i]);
        const int code = kBits == 4 ? field<4, 16>(codes, i)
                                    : field<4, 16>(codes + 4, i) | field<1, 1>(codes, i) << 4;
        return kHasMinimum ? code : code - (1 << (kBits - 1));
      });
}

void widen_iq4_nl(const uint8_t* block, float* values) {
  fill<kSmall, kSmall>(
      values, [&](uint32_t) { return scaled(block, 1); },
      [&](uint32_t i) { return kUnevenLevels[field<4, 16>(block + 2, i)]; });
}

void widen_iq4_xs(const uint8_t* block, float* values) {
  fill<kLarge, 32>(
      values,
      [&](uint32_t g) {
        return scaled(block, (field<4, 1>(block + 4, g) | field<2, 1>(block + 2, g) << 4) - 32);
      },
      [&](uint32_t i) { return kUnevenLevels[field<4, 16>(block + 8, i)]; });
}

void widen_q2_k(const uint8_t* block, float* values) {
  fill<kLarge, 16>(
      values, [&](uint32_t g) { return lowered(block + 80, block[g] & 15, block[g] >> 4); },
      [&](uint32_t i) { return field<2, 32>(block + 16, i); });
}

void widen_q3_k(const uint8_t* block, float* values) {
  fill<kLarge, 16>(
      values,
      [&](uint32_t g) {
        return scaled(block + 108,
                      (field<4, 8>(block + 96, g) | field<2, 4>(block + 104, g) << 4) - 32);
      },
      [&](uint32_t i) { return (field<2, 32>(block + 32, i) | field<1, 32>(block, i) << 2) - 4; });
}

// Eight scales and eight minima of six bits each lie in twelve bytes.
GroupScale six_bit_group(const uint8_t* block, uint32_t g) {
  const uint8_t* const bytes = block + 4;
  const auto number = [&](uint32_t which) {
    const uint8_t first = bytes[4 * which + g % 4];
    return g < 4 ? first & 63 : (bytes[4 + g] >> (4 * which) & 15) | first >> 6 << 4;
  };
  return lowered(block, number(0), number(1));
}

void widen_q4_k(const uint8_t* block, float* values) {
  fill<kLarge, 32>(
      values, [&](uint32_t g) { return six_bit_group(block, g); },
      [&](uint32_t i) { return field<4, 32>(block + 16, i); });
}

void widen_q5_k(const uint8_t* block, float* values) {
  fill<kLarge, 32>(
      values, [&](uint32_t g) { return six_bit_group(block, g); },
      [&](uint32_t i) { return field<4, 32>(block + 48, i) | field<1, 32>(block + 16, i) << 4; });
}

void widen_q6_k(const uint8_t* block, float* values) {
  fill<kLarge, 16>(
      values, [&](uint32_t g) { return scaled(block + 208, static_cast<int8_t>(block[192 + g])); },
      [&](uint32_t i) {
        return (field<4, 64>(block, i) | field<2, 32>(block + 128, i) << 4) - 32;
      });
}

constexpr std::array<WeightType, 15> kWeightTypes{{
    {0, kSmall, 128, widen_f32},
    {1, kSmall, 64, widen_half<Half::kF16>},
    {2, kSmall, 18, widen_small<4, false>},
    {3, kSmall, 20, widen_small<4, true>},
    {6, kSmall, 22, widen_small<5, false>},
    {7, kSmall, 24, widen_small<5, true>},
    {8, kSmall, 34, widen_small<8, false>},
    {10, kLarge, 84, widen_q2_k},
    {11, kLarge, 110, widen_q3_k},
    {12, kLarge, 144, widen_q4_k},
    {13, kLarge, 176, widen_q5_k},
    {14, kLarge, 210, widen_q6_k},
    {20, kSmall, 18, widen_iq4_nl},
    {23, kLarge, 136, widen_iq4_xs},
    {30, kSmall, 64, widen_half<Half::kBf16>},
}};

}  // namespace

std::optional<ElementType> element_type_of_ggml(int32_t ggml_type) {
  for (const ElementType type : kElementTypes) {
    if (is_llama_cache_type(type) && traits(type).ggml_id == ggml_type) return type;
  }
  return std::nullopt;
}

int32_t ggml_type_of(ElementType type) {
  if (!is_llama_cache_type(type))
    fail(ErrorKind::kInvalidArgument, "llama.cpp has no cache of type {}", traits(type).name);
  return traits(type).ggml_id;
}

const WeightType* find_weight_type(uint32_t id) {
  const auto* const found = std::ranges::find(kWeightTypes, id, &WeightType::id);
  return found != kWeightTypes.end() ? found : nullptr;
}

std::vector<float> widen(ElementType type, ByteView bytes) {
  if (is_fp8(type)) {
    const Fp8Format format(precision_of(type));
    std::vector<float> numbers(bytes.size());
    std::ranges::transform(bytes, numbers.begin(),
                           [&](uint8_t byte) { return format.value(byte); });
    return numbers;
  }
  const WeightType& form = *find_weight_type(static_cast<uint32_t>(ggml_type_of(type)));
  const size_t blocks = bytes.size() / form.block_bytes;
  std::vector<float> values((blocks + 1) * form.block_values);
  for (size_t b = 0; b < blocks; ++b)
    form.widen(&bytes[b * form.block_bytes], &values[b * form.block_values]);
  Bytes rest(form.block_bytes);
  std::ranges::copy(bytes.subspan(blocks * form.block_bytes), rest.begin());
  form.widen(rest.data(), &values[blocks * form.block_values]);
  values.resize(values_in(type, bytes.size()));
  return values;
}

}  // namespace kvtrie
