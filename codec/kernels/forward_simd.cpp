#include "codec/kernels/forward.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/forward_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

#include "codec/kernels/forward-inl.h"

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kPanel / 2> kFloats;
constexpr hn::Rebind<hwy::float16_t, decltype(kFloats)> kHalves;
constexpr hn::RebindToUnsigned<decltype(kHalves)> kPatterns;
constexpr size_t kStep = hn::MaxLanes(kFloats);
// Six rows of two vectors leave four of sixteen registers for weights, a value and a product.
constexpr size_t kMostRows = 6;

template <size_t kRows, size_t kVectors>
HWY_INLINE void multiply_columns(const PanelProduct& product, size_t row, size_t column) {
  using Floats = hn::Vec<decltype(kFloats)>;
  const float* const rows = product.rows + row * product.stride;
  const uint16_t* patterns = product.panel + column;
  Floats sums[kRows * kVectors];
  HWY_UNROLL(16)
  for (size_t i = 0; i < kRows * kVectors; ++i) sums[i] = hn::Zero(kFloats);
  for (size_t input = 0; input < product.depth; ++input, patterns += kPanel) {
    Floats weights[kVectors];
    HWY_UNROLL(4)
    for (size_t v = 0; v < kVectors; ++v) {
      weights[v] =
          hn::PromoteTo(kFloats, hn::BitCast(kHalves, hn::LoadU(kPatterns, patterns + v * kStep)));
    }
    HWY_UNROLL(16)
    for (size_t i = 0; i < kRows * kVectors; ++i) {
      const Floats value = hn::Set(kFloats, rows[i / kVectors * product.stride + input]);
      sums[i] = hn::Add(sums[i], hn::Mul(value, weights[i % kVectors]));
    }
  }
  HWY_UNROLL(16)
  for (size_t i = 0; i < kRows * kVectors; ++i) {
    hn::StoreU(
        sums[i], kFloats,
        product.sums + (row + i / kVectors) * product.sum_stride + column + i % kVectors * kStep);
  }
}

template <size_t kRows>
HWY_INLINE void multiply_rows(const PanelProduct& product, size_t row) {
  constexpr size_t kVectors = kRows <= 2 && 4 * kStep <= kPanel ? 4 : 2;
  for (; row + kRows <= product.count; row += kRows) {
    for (size_t column = 0; column < kPanel; column += kVectors * kStep)
      multiply_columns<kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(product, row);
}

void multiply(const PanelProduct& product) noexcept {
  multiply_rows<kMostRows>(PanelProduct(product), 0);
}

ForwardKernels forward_kernels() {
  return {.multiply = multiply, .exponentiate = exponentiate, .gate = gate};
}

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(forward_kernels);
ForwardKernels simd_forward_kernels() { return HWY_DYNAMIC_DISPATCH(forward_kernels)(); }
}  // namespace kvtrie
#endif
