#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "codec/kernels/matrix.h"
#include "codec/kernels/range_coder.h"

namespace kvtrie {

// These kernels predict, quantise and restore a lossy block's rows of coefficients (spec, "Lossy
// blocks"). coefficients-inl.h holds their source, which is compiled for each target.

// References are weighted in bands of this many coefficients.
constexpr size_t kBand = 4 * kTile;
constexpr size_t kReferences = 2;

struct Reference {
  const float* values;
  size_t tiles;  // that predict anything
  float weight;
};

struct RowReferences {
  std::array<Reference, kReferences> rows;
  const uint8_t* gains;  // by band. A gain times a weight counts 256ths.
};

struct Rounding {
  float inverse_step;
  float code_price;  // of a code that is not 0, in squared steps
  size_t unit;       // Savings are summed over this many tiles at a time.
};

// These are sums of products among a row (x) and its references (a and b).
struct ReferenceProducts {
  float xa, xb, aa, ab, bb;
};

struct CoefficientKernels {
  void (*restore_row)(const RowReferences&, const int16_t* codes, float step, size_t tiles,
                      float* values) noexcept;
  // Gives the nearest codes. A unit's saving is how much less its squared error is with those codes
  // than with all its coefficients 0, in squared steps, less the codes' price.
  void (*round_row)(const RowReferences&, const float* values, size_t tiles, const Rounding&,
                    int16_t* codes, float* savings) noexcept;
  // Each coefficient is first multiplied by its scale, and a reference's by its gain too.
  ReferenceProducts (*reference_products)(const RowReferences&, const float* values,
                                          const float* scales, size_t tiles) noexcept;
  // Predicts a row with no gains, from only the references' values that are larger than `least`.
  // Adds the prediction times the row to `along`, and its square to `sizes`, place by place.
  void (*add_gain_products)(const RowReferences&, const std::array<float, kReferences>& least,
                            const float* values, size_t tiles, float* along, float* sizes) noexcept;
  // Rounds each tile of a row, times `scale`, into its slot of the features.
  void (*to_features)(const float* values, const uint32_t* slots, size_t tiles, float scale,
                      int16_t* features) noexcept;
  void (*subtract)(float* values, const float* others, size_t count) noexcept;
  void (*add_squared_differences)(const float* values, const float* means, size_t count,
                                  float* sums) noexcept;
  // Bounds each value by kLargestPrediction, and adds it to its sum. Returns their squared length.
  float (*bound_and_sum)(float* values, size_t tiles, float* sums) noexcept;
};

CoefficientKernels scalar_coefficient_kernels();
CoefficientKernels simd_coefficient_kernels();

}  // namespace kvtrie
