#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "codec/half.h"

namespace kvtrie {

// These are the inputs for predicting one row from two earlier rows of 16-bit floats (spec,
// "Prediction").
struct RowPredictor {
  Half half;
  size_t width;  // a multiple of kChannelMultiple
  const float* means;
  const float* previous_gains;
  const float* reference_gains;
  const uint8_t* previous;
  const uint8_t* reference;
  float previous_weight;
  float reference_weight;
};

constexpr float kLargestFitted = 0x1p30F;

// Returns the value, or 0 if it is huge or not finite, so that it is safe to predict from.
inline float tamed(float value) { return std::fabs(value) < kLargestFitted ? value : 0; }

struct PredictorKernels {
  void (*predict_row)(const RowPredictor&, float* predictions) noexcept;
  void (*widen_tamed)(Half, const uint8_t* patterns, size_t count, float* values) noexcept;
};

PredictorKernels scalar_predictor_kernels();
PredictorKernels simd_predictor_kernels();

}  // namespace kvtrie
