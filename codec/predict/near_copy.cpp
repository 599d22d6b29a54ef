#include "codec/predict/near_copy.h"

#include <algorithm>

namespace kvtrie {

void NearCopyModel::write(StreamWriter& out) const {
  out.put(Stream::kChannelLevel, bytes_of(levels));
  out.put(Stream::kRowLevel, bytes_of(row_levels));
}

void NearCopyModel::read(StreamReader& in, size_t rows, size_t width) {
  in.take_signed(Stream::kChannelLevel, width, levels);
  read_row_levels(in, rows, 0, row_levels);
}

void NearCopyForecaster::reset(const PlaneValues& plane, const PlaneValues& base,
                               const NearCopyModel& model, const Kernels& kernels) {
  plane_ = &plane;
  base_ = &base;
  model_ = &model;
  kernels_ = &kernels;
  channel_levels_.assign(model.levels.begin(), model.levels.end());
  levels_.resize(plane.width());
  predictions_.resize(plane.width());
}

RowForecast NearCopyForecaster::forecast(size_t row) {
  const size_t width = plane_->width();
  float* const predictions = predictions_.data();
  int32_t* const levels = levels_.data();
  const int32_t row_level = model_->row_levels[row];  // NOLINT(*-signed-char-misuse)
  base_->widen_row(row, predictions);
  const Precision precision = plane_->precision();
  if (const GroupScale* const groups = plane_->groups(row)) {
    kernels_->loops.forecast_codes(groups, width, channel_levels_.data(), row_level, predictions,
                                   levels);
  } else {
    for (size_t c = 0; c < width; ++c) levels[c] = channel_levels_[c] + row_level;
  }
  kernels_->loops.allow_for_rounding(precision, width, predictions, levels);
  return {.precision = precision,
          .width = width,
          .predictions = predictions,
          .levels = levels,
          .row_level = 0};
}

void flip_leftovers(ByteSpan row, const uint8_t* base_row, Spread leftover) {
  for (size_t unit = 0; unit < row.size(); unit += leftover.stride) {
    for (size_t i = unit; i < unit + leftover.taken; ++i) row[i] ^= base_row[i];
  }
}

}  // namespace kvtrie
