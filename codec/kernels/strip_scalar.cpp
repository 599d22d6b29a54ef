#include "codec/kernels/strip.h"

namespace kvtrie {
namespace {
#include "codec/kernels/strip-inl.h"
}  // namespace

StripKernels scalar_strip_kernels() { return strip_kernels(); }

}  // namespace kvtrie
