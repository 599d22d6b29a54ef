#include "codec/kernels/coefficients.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/coefficients_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/kernels/float_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {
#include "codec/kernels/coefficients-inl.h"
}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(coefficient_kernels);
CoefficientKernels simd_coefficient_kernels() {
  return HWY_DYNAMIC_DISPATCH(coefficient_kernels)();
}
}  // namespace kvtrie
#endif
