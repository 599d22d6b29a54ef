#include <algorithm>

#include "codec/bytes.h"
#include "codec/kernels/matrix.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/matrix_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<int32_t, kTile> kSums;
constexpr hn::Repartition<int16_t, decltype(kSums)> kPairs;
constexpr size_t kStep = hn::MaxLanes(kSums);

using Sums = hn::Vec<decltype(kSums)>;
using Pairs = hn::Vec<decltype(kPairs)>;

// VNNI does this in one instruction. Highway would use it only in a target of its own, for which
// every other kernel would have to be compiled again.
template <bool kVnni>
HWY_INLINE Sums add_products(Sums sums, Pairs a, Pairs b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (kVnni) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }
#endif
  sums = hn::Add(sums, hn::WidenMulPairwiseAdd(kSums, a, b));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm("" : "+v"(sums.raw));  // else the compiler would reorder the sums, and run out of registers
#endif
  return sums;
}

// Multiplies four rows for `kVectors` vectors of outputs, whose weights and sums lie those strides
// apart.
template <size_t kVectors, bool kVnni>
HWY_INLINE void multiply_batch(const int16_t* features, const int16_t* weights, size_t tiles,
                               size_t weight_stride, int32_t* sums, size_t sum_stride) {
  Sums totals[kBatchRows * kVectors];
  const auto place = [&](size_t i) {
    return sums + i / kVectors * kTile + i % kVectors * sum_stride;
  };
  HWY_UNROLL(16)
  for (size_t i = 0; i < kBatchRows * kVectors; ++i) totals[i] = hn::LoadU(kSums, place(i));
  // Sixteen sums make a step long enough as it is.
  constexpr size_t kInputsAtOnce = kVectors > 2 ? 2 : kTile;
  for (size_t tile = 0; tile < tiles; ++tile, features += kTileFeatures - kTile) {
    HWY_UNROLL(1)
    for (size_t first = 0; first < kTile; first += kInputsAtOnce) {
      HWY_UNROLL(8)
      for (size_t input = 0; input < kInputsAtOnce;
           input += 2, features += 2, weights += 2 * kTile) {
        HWY_UNROLL(16)
        for (size_t i = 0; i < kBatchRows * kVectors; ++i) {
          const auto pair =
              load<int32_t>(reinterpret_cast<const uint8_t*>(features + i / kVectors * kTile));
          totals[i] =
              add_products<kVnni>(totals[i], hn::BitCast(kPairs, hn::Set(kSums, pair)),
                                  hn::LoadU(kPairs, weights + i % kVectors * weight_stride));
        }
      }
    }
  }
  HWY_UNROLL(16)
  for (size_t i = 0; i < kBatchRows * kVectors; ++i) hn::StoreU(totals[i], kSums, place(i));
}

template <bool kVnni>
void multiply_add(const TileProduct& product, int32_t* all_sums) noexcept {
  // Two vectors of outputs for four rows leave registers for the weights, even in SSE's sixteen.
  constexpr size_t kVectors = kStep == kTile ? 1 : 2;
  for (size_t output = 0; output < product.outputs;) {
    const bool at_once = kStep == kTile && product.outputs - output >= kOutputsAtOnce;
    const int16_t* const weights = product.weights + output * product.weight_stride;
    for (size_t batch = 0; batch < product.batches; ++batch) {
      const int16_t* const features = product.features + batch * product.batch_stride;
      int32_t* const sums = all_sums + output * product.sum_stride + batch * kTileFeatures;
      if (at_once) {
        multiply_batch<kOutputsAtOnce, kVnni>(features, weights, product.tiles,
                                              product.weight_stride, sums, product.sum_stride);
      }
      // So few sums would wait for VNNI's longer latency.
      for (size_t first = 0; first < kTile && !at_once; first += kVectors * kStep)
        multiply_batch<kVectors, false>(features, weights + 2 * first, product.tiles, 2 * kStep,
                                        sums + first, kStep);
    }
    output += at_once ? kOutputsAtOnce : 1;
  }
}

// The zeros below the diagonal change no sum, so whole vectors of outputs go together.
template <size_t kVectors>
HWY_INLINE void multiply_outputs(const HeadProduct& product, size_t row, size_t first) {
  constexpr hn::Rebind<float, decltype(kSums)> kFloats;
  const float* const rows = product.rows + row * product.stride;
  hn::Vec<decltype(kFloats)> sums[kBatchRows * kVectors];
  HWY_UNROLL(16)
  for (size_t i = 0; i < kBatchRows * kVectors; ++i) sums[i] = hn::Zero(kFloats);
  for (size_t input = 0; input < first + kVectors * kStep; ++input) {
    const float* const weights = product.matrix + input * product.head + first;
    HWY_UNROLL(16)
    for (size_t i = 0; i < kBatchRows * kVectors; ++i) {
      sums[i] =
          hn::Add(sums[i], hn::Mul(hn::Set(kFloats, rows[i / kVectors * product.stride + input]),
                                   hn::LoadU(kFloats, weights + i % kVectors * kStep)));
    }
  }
  HWY_UNROLL(16)
  for (size_t i = 0; i < kBatchRows * kVectors; ++i)
    hn::StoreU(sums[i], kFloats,
               product.products + (row + i / kVectors) * product.product_stride + first +
                   i % kVectors * kStep);
}

void multiply_head(const HeadProduct& head_product) noexcept {
  const HeadProduct product = head_product;
  for (size_t row = 0; row < product.batches * kBatchRows; row += kBatchRows) {
    for (size_t r = row + kBatchRows;
         r < std::min(row + 2 * kBatchRows, product.batches * kBatchRows); ++r) {
      for (size_t at = 0; at < product.head; at += kTile)
        __builtin_prefetch(product.rows + r * product.stride + at);
    }
    size_t first = 0;
    for (; first + 2 * kStep <= product.head; first += 2 * kStep)
      multiply_outputs<2>(product, row, first);
    if (first < product.head) multiply_outputs<1>(product, row, first);
  }
}

MatrixKernels matrix_kernels() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni"))
    return {.multiply_add = multiply_add<true>, .multiply_head = multiply_head};
#endif
  return {.multiply_add = multiply_add<false>, .multiply_head = multiply_head};
}

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(matrix_kernels);
MatrixKernels simd_matrix_kernels() { return HWY_DYNAMIC_DISPATCH(matrix_kernels)(); }
}  // namespace kvtrie
#endif
