#include "codec/predict/forecaster.h"

#include <algorithm>

namespace kvtrie {

void Forecaster::reset(const PlaneValues& plane, const PlaneModel& model,
                       const Distances& distances, const Kernels& kernels) {
  plane_ = &plane;
  model_ = &model;
  distances_ = &distances;
  kernels_ = &kernels;
  const size_t width = plane.width();
  for (std::vector<float>* row : {&means_, &previous_gains_, &reference_gains_, &predictions_}) {
    row->resize(width);
  }
  code_levels_.resize(width);
  levels_.assign(model.levels.begin(), model.levels.end());
  for (size_t c = 0; c < width; ++c) {
    means_[c] = static_cast<float>(model.means[c]) * mean_step(model.levels[c]);
    previous_gains_[c] = static_cast<float>(model.previous_gains[c]) / kUnitGain;
    reference_gains_[c] = static_cast<float>(model.reference_gains[c]) / kUnitGain;
  }
}

RowForecast Forecaster::forecast(size_t row) {
  const size_t width = plane_->width();
  if (row == 0) {
    std::ranges::copy(means_, predictions_.begin());
  } else {
    kernels_->predictor.predict_row(
        {.half = plane_->value_half(),
         .width = width,
         .means = means_.data(),
         .previous_gains = previous_gains_.data(),
         .reference_gains = reference_gains_.data(),
         .previous = plane_->values(row - 1),
         .reference = plane_->values(row - (*distances_)[row]),
         .previous_weight = static_cast<float>(model_->previous_weights[row]) / kUnitWeight,
         .reference_weight = static_cast<float>(model_->reference_weights[row]) / kUnitWeight},
        predictions_.data());
  }
  RowForecast result{.precision = plane_->precision(),
                     .width = width,
                     .predictions = predictions_.data(),
                     .levels = levels_.data(),
                     .row_level = model_->row_levels[row]};
  if (const GroupScale* const groups = plane_->groups(row)) {
    kernels_->loops.forecast_codes(groups, width, levels_.data(), result.row_level,
                                   predictions_.data(), code_levels_.data());
    result.levels = code_levels_.data();
    result.row_level = 0;
  }
  if (is_fp8(plane_->shape().type))
    kernels_->loops.add_half_step(result.precision, width, predictions_.data());
  return result;
}

}  // namespace kvtrie
