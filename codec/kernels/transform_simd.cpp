#include "codec/kernels/transform.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/transform_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {
#include "codec/kernels/transform-inl.h"

#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_ARCH_ARM_A64
// Compilers do not use the CPU's own conversion to f16 by themselves.
void narrow_natively(Half half, const float* values, size_t count, uint8_t* patterns) noexcept {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr hn::CappedTag<float, kTile> kFloats;
  constexpr hn::Rebind<hwy::float16_t, decltype(kFloats)> kHalves;
  constexpr hn::Repartition<uint8_t, decltype(kHalves)> kBytes;
  constexpr float kLargest = 65504;
  size_t done = 0;
  for (; half == Half::kF16 && done + hn::Lanes(kFloats) <= count; done += hn::Lanes(kFloats)) {
    const auto kept = hn::Clamp(hn::LoadU(kFloats, values + done), hn::Set(kFloats, -kLargest),
                                hn::Set(kFloats, kLargest));
    hn::StoreU(hn::BitCast(kBytes, hn::DemoteTo(kHalves, kept)), kBytes, patterns + 2 * done);
  }
  if (done != count) narrow(half, values + done, count - done, patterns + 2 * done);
}
#else
constexpr auto narrow_natively = narrow;
#endif

TransformKernels native_transform_kernels() {
  TransformKernels kernels = transform_kernels();
  kernels.narrow = narrow_natively;
  return kernels;
}

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(native_transform_kernels);
TransformKernels simd_transform_kernels() {
  return HWY_DYNAMIC_DISPATCH(native_transform_kernels)();
}
}  // namespace kvtrie
#endif
