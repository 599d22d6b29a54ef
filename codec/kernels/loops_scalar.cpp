#include "codec/kernels/loops.h"

namespace kvtrie {
namespace {
#include "codec/kernels/loops-inl.h"
}  // namespace

LoopKernels scalar_loop_kernels() { return loop_kernels(); }

}  // namespace kvtrie
