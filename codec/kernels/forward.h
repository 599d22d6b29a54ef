#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtrie {

// These are the hot loops of the portable forward pass (spec/model.md). Lanes go across outputs, so
// each sum is taken in the order of its inputs, whatever the vector width or the number of rows.

// A **panel** is this many columns of a matrix, as finite f16 patterns, input by input.
constexpr size_t kPanel = 32;

constexpr size_t panels_for(size_t columns) { return (columns + kPanel - 1) / kPanel; }

struct PanelProduct {
  const float* rows;
  size_t stride;
  size_t count;
  const uint16_t* panel;
  size_t depth;
  float* sums;
  size_t sum_stride;
};

// These describe a softmax before it is divided by its sum.
struct Exponentials {
  float top;
  float sum;
};

struct ForwardKernels {
  void (*multiply)(const PanelProduct&) noexcept;
  // Replaces each of `count` scores by exp(score - the top score), and zeros the rest of their last
  // panel.
  Exponentials (*exponentiate)(float* scores, size_t count) noexcept;
  // Replaces each gate by SiLU(gate) times its value.
  void (*gate)(float* gates, const float* values, size_t count) noexcept;
};

ForwardKernels scalar_forward_kernels();
ForwardKernels simd_forward_kernels();

}  // namespace kvtrie
