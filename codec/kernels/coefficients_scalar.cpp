#include "codec/kernels/coefficients.h"
#include "codec/kernels/float_tile.h"

namespace kvtrie {
namespace {
using FloatTile = ScalarTile;
#include "codec/kernels/coefficients-inl.h"
}  // namespace

CoefficientKernels scalar_coefficient_kernels() { return coefficient_kernels(); }

}  // namespace kvtrie
