#include "codec/predict/near_copy_fitter.h"

#include <algorithm>
#include <cmath>

#include "codec/predict/level_fitter.h"

namespace kvtrie {

NearCopyModel fit_near_copy(const PlaneValues& plane, const PlaneValues& base,
                            Scratch<float>& scratch) {
  // Most differences are 0, so it takes many rows to tell one channel's scale from another's.
  constexpr size_t kRowsForChannels = 32;
  const size_t width = plane.width();
  const size_t rows = plane.rows();
  float* const sizes = scratch.take((rows + 2) * width).data();
  float* const other = sizes + rows * width;
  float* const sums = other + width;
  std::fill_n(sums, width, 0);
  for (size_t r = 0; r < rows; ++r) {
    float* const row = sizes + r * width;
    plane.widen_row(r, row);
    base.widen_row(r, other);
    for (size_t c = 0; c < width; ++c) sums[c] += row[c] = std::fabs(row[c] - other[c]);
  }
  float total = 0;
  for (const float sum : std::span(sums, width)) total += sum;
  const int32_t overall = std::clamp(level_of(total / static_cast<float>(rows * width)), -128, 127);
  std::vector<int32_t> levels(width, overall);
  NearCopyModel model;
  const ResidualSizes residuals{.sizes = sizes, .rows = rows, .strip_width = width};
  fit_row_levels(residuals, levels, model.row_levels);
  if (rows >= kRowsForChannels) {
    fit_channel_levels(residuals, model.row_levels, levels);
    fit_row_levels(residuals, levels, model.row_levels);
  }
  for (const int32_t level : levels) model.levels.push_back(static_cast<int8_t>(level));
  for (size_t r = 0; r < rows; ++r) {
    if (std::equal(plane.row_bytes(r), plane.row_bytes(r + 1), base.row_bytes(r)))
      model.row_levels[r] = kCopyRow;
  }
  return model;
}

}  // namespace kvtrie
