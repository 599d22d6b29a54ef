#include <algorithm>
#include <array>

#include "codec/half.h"
#include "codec/kernels/forward.h"

namespace kvtrie {
namespace {

#include "codec/kernels/forward-inl.h"

void multiply(const PanelProduct& product) noexcept {
  for (size_t r = 0; r < product.count; ++r)
    std::fill_n(product.sums + r * product.sum_stride, kPanel, 0);
  std::array<float, kPanel> weights{};
  for (size_t input = 0; input < product.depth; ++input) {
    for (size_t i = 0; i < kPanel; ++i)
      weights[i] = widen(Half::kF16, product.panel[input * kPanel + i]);
    for (size_t r = 0; r < product.count; ++r) {
      const float value = product.rows[r * product.stride + input];
      float* const sums = product.sums + r * product.sum_stride;
      for (size_t i = 0; i < kPanel; ++i) sums[i] += value * weights[i];
    }
  }
}

}  // namespace

ForwardKernels scalar_forward_kernels() {
  return {.multiply = multiply, .exponentiate = exponentiate, .gate = gate};
}

}  // namespace kvtrie
