#include "codec/kernels/matrix.h"
#include "tools/bench/peaks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tools/bench/peaks_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<int32_t, kTile> kSums;
constexpr hn::Repartition<int16_t, decltype(kSums)> kPairs;
constexpr size_t kProducts = 1 << 23;

// The compiler must take the vector as used and changed.
template <class Vector>
HWY_INLINE void touch(Vector& vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(vector.raw));
#else
  hwy::PreventElision(vector);
#endif
}

size_t multiply_words() {
  auto weights = hn::Iota(kSums, 1);
  HWY_UNROLL(16)
  for (size_t i = 0; i < kProducts; ++i) {
    touch(weights);
    const auto pairs = hn::BitCast(kPairs, weights);
    auto product = hn::WidenMulPairwiseAdd(kSums, pairs, pairs);
    touch(product);
  }
  return kProducts * hn::Lanes(kPairs);
}

size_t multiply_floats() {
  constexpr hn::Rebind<float, decltype(kSums)> kFloats;
  auto values = hn::Iota(kFloats, 1);
  HWY_UNROLL(16)
  for (size_t i = 0; i < kProducts; ++i) {
    touch(values);
    auto product = hn::Mul(values, values);
    touch(product);
    auto sum = hn::Add(values, values);
    touch(sum);
  }
  return kProducts * hn::Lanes(kFloats);
}

PeakLoops peak_loops() { return {.words = multiply_words, .floats = multiply_floats}; }

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {

HWY_EXPORT(peak_loops);

std::vector<PeakLoops> all_peak_loops() {
  std::vector<PeakLoops> loops;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::GetChosenTarget().Update(target);
    loops.push_back(HWY_DYNAMIC_DISPATCH(peak_loops)());
  }
  return loops;
}

}  // namespace kvtrie
#endif
