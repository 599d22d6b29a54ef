#include "codec/kernels/predictor.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/predictor_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

template <Half kHalf>
void predict(const RowPredictor& predictor, float* predictions) {
  const RowPredictor row = predictor;
  const Floats previous_weight = hn::Set(kF, row.previous_weight);
  const Floats reference_weight = hn::Set(kF, row.reference_weight);
  for (size_t c = 0; c < row.width; c += kStep) {
    const Floats mean = hn::LoadU(kF, row.means + c);
    const Floats previous = hn::Mul(hn::Mul(hn::LoadU(kF, row.previous_gains + c), previous_weight),
                                    hn::Sub(load_widened<kHalf>(row.previous + 2 * c), mean));
    const Floats reference =
        hn::Mul(hn::Mul(hn::LoadU(kF, row.reference_gains + c), reference_weight),
                hn::Sub(load_widened<kHalf>(row.reference + 2 * c), mean));
    hn::StoreU(hn::Add(hn::Add(mean, previous), reference), kF, predictions + c);
  }
}

template <Half kHalf>
void widen_all(const uint8_t* patterns, size_t count, float* values) {
  for (size_t i = 0; i < count; i += kStep) {
    const Floats value = load_widened<kHalf>(patterns + 2 * i);
    hn::StoreU(hn::IfThenElseZero(hn::Lt(hn::Abs(value), hn::Set(kF, kLargestFitted)), value), kF,
               values + i);
  }
}

void predict_row(const RowPredictor& row, float* predictions) noexcept {
  (row.half == Half::kF16 ? predict<Half::kF16> : predict<Half::kBf16>)(row, predictions);
}

void widen_tamed(Half half, const uint8_t* patterns, size_t count, float* values) noexcept {
  (half == Half::kF16 ? widen_all<Half::kF16> : widen_all<Half::kBf16>)(patterns, count, values);
}

PredictorKernels predictor_kernels() {
  return {.predict_row = predict_row, .widen_tamed = widen_tamed};
}

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(predictor_kernels);
PredictorKernels simd_predictor_kernels() { return HWY_DYNAMIC_DISPATCH(predictor_kernels)(); }
}  // namespace kvtrie
#endif
