#include "codec/kernels/strip.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/strip_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {
#include "codec/kernels/strip-inl.h"
}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(strip_kernels);
StripKernels simd_strip_kernels() { return HWY_DYNAMIC_DISPATCH(strip_kernels)(); }
}  // namespace kvtrie
#endif
