#include "codec/kernels/loops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/loops_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {
#include "codec/kernels/loops-inl.h"
}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(loop_kernels);
LoopKernels simd_loop_kernels() { return HWY_DYNAMIC_DISPATCH(loop_kernels)(); }
}  // namespace kvtrie
#endif
