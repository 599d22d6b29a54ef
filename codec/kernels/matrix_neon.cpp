// These are the integer products for AArch64. Highway has no operation for NEON's products by a
// lane, and uses its dot product only on CPUs that also have bf16, which Apple's M1 has not.

#include "codec/kernels/matrix.h"

#ifdef __aarch64__
#include <arm_neon.h>
#ifndef __ARM_FEATURE_DOTPROD
#include <sys/auxv.h>
#endif

namespace kvtrie {
namespace {

constexpr size_t kVectorSums = 4;

// A gang's sums for half a tile of outputs leave registers for its features and the weights.
using HalfSums = std::array<std::array<int32x4_t, 2>, kGangRows>;

template <int kPair>
[[gnu::always_inline]] inline void add_pair(const std::array<int16x8_t, kGangRows>& features,
                                            const int16_t* weights, HalfSums& totals) {
  const int16x8x2_t pair = vld2q_s16(weights + kPair * 2 * kTile);
#pragma GCC unroll 6
  for (size_t r = 0; r < kGangRows; ++r) {
    auto& [low, high] = totals[r];
    low = vmlal_laneq_s16(low, vget_low_s16(pair.val[0]), features[r], 2 * kPair);
    high = vmlal_high_laneq_s16(high, pair.val[0], features[r], 2 * kPair);
    low = vmlal_laneq_s16(low, vget_low_s16(pair.val[1]), features[r], 2 * kPair + 1);
    high = vmlal_high_laneq_s16(high, pair.val[1], features[r], 2 * kPair + 1);
  }
}

void add_words(const WordProduct& product, int32_t* all_sums) noexcept {
  constexpr size_t kHalf = kTile / 2;
  for (size_t output = 0; output < product.outputs * kTile; output += kHalf) {
    int32_t* const sums = all_sums + output;
    HalfSums totals;  // NOLINT(*-member-init)
    for (size_t r = 0; r < kGangRows; ++r)
      totals[r] = {vld1q_s32(sums + r * kRowSums), vld1q_s32(sums + r * kRowSums + kVectorSums)};
    const int16_t* weights = product.weights[output / kTile] + weight_index(0, output % kTile);
    const size_t end = (product.first_tile + product.tiles) * kTile;
    for (size_t input = product.first_tile * kTile; input < end;
         input += kHalf, weights += kHalf * kTile) {
      std::array<int16x8_t, kGangRows> features;  // NOLINT(*-member-init)
      for (size_t r = 0; r < kGangRows; ++r) features[r] = vld1q_s16(product.rows[r] + input);
      add_pair<0>(features, weights, totals);
      add_pair<1>(features, weights, totals);
      add_pair<2>(features, weights, totals);
      add_pair<3>(features, weights, totals);
    }
    for (size_t r = 0; r < kGangRows; ++r) {
      vst1q_s32(sums + r * kRowSums, totals[r][0]);
      vst1q_s32(sums + r * kRowSums + kVectorSums, totals[r][1]);
    }
  }
}

#ifdef __ARM_FEATURE_DOTPROD
#define KVTRIE_DOT_PRODUCT
bool has_dot_product() { return true; }
#else
#define KVTRIE_DOT_PRODUCT [[gnu::target("arch=armv8.2-a+dotprod")]]
bool has_dot_product() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

// Both factors of a dot product are signed, so biased weights lose their bias as they are loaded.
template <int kQuad, class Weight>
KVTRIE_DOT_PRODUCT [[gnu::always_inline]] inline void add_quad(
    const std::array<int8x16_t, kGangRows>& features, const Weight* weights, HalfSums& totals) {
#pragma GCC unroll 2
  for (size_t v = 0; v < 2; ++v) {
    int8x16_t four = vld1q_s8(reinterpret_cast<const int8_t*>(weights) +
                              weight_index<4>(4 * kQuad, v * kVectorSums));
    if constexpr (std::is_unsigned_v<Weight>) four = veorq_s8(four, vdupq_n_s8(INT8_MIN));
#pragma GCC unroll 6
    for (size_t r = 0; r < kGangRows; ++r)
      totals[r][v] = vdotq_laneq_s32(totals[r][v], four, features[r], kQuad);
  }
}

// Calls take(sums, their place among the product's) for each vector of them.
template <class Feature, class Weight, class Take>
KVTRIE_DOT_PRODUCT [[gnu::always_inline]] inline void dot_products(
    const Product<Feature, Weight>& product, const Take& take) {
  for (size_t output = 0; output < product.outputs * kTile; output += 2 * kVectorSums) {
    HalfSums totals{};
    const Weight* weights = product.weights[output / kTile] + weight_index<4>(0, output % kTile);
    const size_t end = (product.first_tile + product.tiles) * kTile;
    for (size_t input = product.first_tile * kTile; input < end;
         input += kTile, weights += kTileWeights) {
      std::array<int8x16_t, kGangRows> features;  // NOLINT(*-member-init)
      for (size_t r = 0; r < kGangRows; ++r)
        features[r] = vld1q_s8(reinterpret_cast<const int8_t*>(product.rows[r]) + input);
      add_quad<0>(features, weights, totals);
      add_quad<1>(features, weights, totals);
      add_quad<2>(features, weights, totals);
      add_quad<3>(features, weights, totals);
    }
#pragma GCC unroll 12
    for (size_t i = 0; i < 2 * kGangRows; ++i)
      take(vreinterpretq_u32_s32(totals[i / 2][i % 2]),
           i / 2 * kRowSums + output + i % 2 * kVectorSums);
  }
}

// Unsigned sums wrap.
uint32x4_t load_sums(const int32_t* sums) { return vreinterpretq_u32_s32(vld1q_s32(sums)); }

KVTRIE_DOT_PRODUCT void multiply_bytes(const ByteProduct& product, const int32_t* /*row_totals*/,
                                       const int32_t* multipliers, int32_t* sums) noexcept {
  dot_products(product, [=](uint32x4_t total, size_t at) {
    vst1q_s32(sums + at,
              vreinterpretq_s32_u32(vmulq_u32(total, load_sums(multipliers + at % kRowSums))));
  });
}

// The features have no bias here, and count as signed.
KVTRIE_DOT_PRODUCT void add_full_bytes(const FullByteProduct& product, int32_t* sums) noexcept {
  dot_products(product, [=](uint32x4_t total, size_t at) {
    vst1q_s32(sums + at, vreinterpretq_s32_u32(vaddq_u32(total, load_sums(sums + at))));
  });
}

// Without a dot product, bytes are multiplied into 16 bits, which hold a basis's products for the
// four quads of a tile. Each vector of sums then has two lanes for each of two outputs.
void multiply_bytes_widening(const ByteProduct& product, const int32_t* /*row_totals*/,
                             const int32_t* multipliers, int32_t* sums) noexcept {
  static_assert(4 * kLargestByteWeight * kLargestByteFeature <= INT16_MAX);
  const size_t end = (product.first_tile + product.tiles) * kTile;
  for (size_t output = 0; output < product.outputs * kTile; output += kVectorSums) {
    HalfSums totals{};
    const uint8_t* weights = product.weights[output / kTile] + weight_index<4>(0, output % kTile);
    for (size_t input = product.first_tile * kTile; input < end;
         input += kTile, weights += kTileWeights) {
      std::array<int8x16_t, 4> quads;  // NOLINT(*-member-init)
      for (size_t q = 0; q < 4; ++q)
        quads[q] = vreinterpretq_s8_u8(
            veorq_u8(vld1q_u8(weights + weight_index<4>(4 * q, 0)), vdupq_n_u8(kWeightBias)));
#pragma GCC unroll 6
      for (size_t r = 0; r < kGangRows; ++r) {
        const int32x4x4_t fours =
            vld4q_dup_s32(reinterpret_cast<const int32_t*>(product.rows[r] + input));
        const auto four = [&](size_t q) { return vreinterpretq_s8_s32(fours.val[q]); };
        int16x8_t low = vmull_s8(vget_low_s8(quads[0]), vget_low_s8(four(0)));
        int16x8_t high = vmull_high_s8(quads[0], four(0));
#pragma GCC unroll 3
        for (size_t q = 1; q < 4; ++q) {
          low = vmlal_s8(low, vget_low_s8(quads[q]), vget_low_s8(four(q)));
          high = vmlal_high_s8(high, quads[q], four(q));
        }
        totals[r] = {vpadalq_s16(totals[r][0], low), vpadalq_s16(totals[r][1], high)};
      }
    }
    for (size_t r = 0; r < kGangRows; ++r) {
      const uint32x4_t total = vreinterpretq_u32_s32(vpaddq_s32(totals[r][0], totals[r][1]));
      vst1q_s32(sums + r * kRowSums + output,
                vreinterpretq_s32_u32(vmulq_u32(total, load_sums(multipliers + output))));
    }
  }
}

}  // namespace

void use_neon_products(MatrixKernels& kernels) {
  kernels.add_words = add_words;
  kernels.multiply_bytes = multiply_bytes_widening;
  if (!has_dot_product()) return;
  kernels.multiply_bytes = multiply_bytes;
  kernels.add_full_bytes = add_full_bytes;
  kernels.prefers_bytes = true;
  kernels.feature_bias = 0;
}

}  // namespace kvtrie
#endif
