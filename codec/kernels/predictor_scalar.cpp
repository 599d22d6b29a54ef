#include "codec/bytes.h"
#include "codec/kernels/predictor.h"

namespace kvtrie {
namespace {

void predict_row(const RowPredictor& row, float* predictions) noexcept {
  for (size_t c = 0; c < row.width; ++c) {
    const float previous = widen(row.half, load<uint16_t>(row.previous + 2 * c)) - row.means[c];
    const float reference = widen(row.half, load<uint16_t>(row.reference + 2 * c)) - row.means[c];
    predictions[c] = (row.means[c] + (row.previous_gains[c] * row.previous_weight) * previous) +
                     (row.reference_gains[c] * row.reference_weight) * reference;
  }
}

void widen_tamed(Half half, const uint8_t* patterns, size_t count, float* values) noexcept {
  for (size_t i = 0; i < count; ++i)
    values[i] = tamed(widen(half, load<uint16_t>(patterns + 2 * i)));
}

}  // namespace

PredictorKernels scalar_predictor_kernels() {
  return {.predict_row = predict_row, .widen_tamed = widen_tamed};
}

}  // namespace kvtrie
