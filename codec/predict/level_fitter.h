#pragma once

#include <span>
#include <vector>

#include "codec/kernels/range_coder.h"

namespace kvtrie {

// These are the sizes of a plane's residuals, by strip, row and channel.
struct ResidualSizes {
  const float* sizes;
  size_t rows;
  size_t strip_width;  // a multiple of kChannelMultiple
};

// Fits the best scale level for each row, given one for each channel.
void fit_row_levels(const ResidualSizes& residuals, std::span<const int32_t> levels,
                    std::vector<int8_t>& row_levels);

// Fits the best scale level for each channel, given those of the rows. Rows at the lowest level are
// left out, as they say nothing of a scale.
void fit_channel_levels(const ResidualSizes& residuals, std::span<const int8_t> row_levels,
                        std::span<int32_t> levels);

}  // namespace kvtrie
