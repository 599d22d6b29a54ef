#include "codec/predict/level_fitter.h"

#include <numeric>

#include "codec/kernels/loops.h"
#include "codec/predict/fitting.h"

namespace kvtrie {
namespace {

using Lanes = std::array<float, kChannelMultiple>;

const float* start_of(const ResidualSizes& residuals, size_t channel) {
  const size_t in_strip = channel % residuals.strip_width;
  return residuals.sizes + (channel - in_strip) * residuals.rows + in_strip;
}

}  // namespace

void fit_row_levels(const ResidualSizes& residuals, std::span<const int32_t> levels,
                    std::vector<int8_t>& row_levels) {
  std::vector<Lanes> sums(residuals.rows);
  for (size_t first = 0; first < levels.size(); first += kChannelMultiple) {
    Lanes factors{};
    for (size_t i = 0; i < kChannelMultiple; ++i) factors[i] = scale_of_level(-levels[first + i]);
    const float* sizes = start_of(residuals, first);
    for (Lanes& sum : sums) {
      Lanes terms{};
      for (size_t i = 0; i < kChannelMultiple; ++i) terms[i] = sum[i] + sizes[i] * factors[i];
      sum = terms;
      sizes += residuals.strip_width;
    }
  }
  row_levels.clear();
  for (const Lanes& sum : sums) {
    const float mean =
        std::accumulate(sum.begin(), sum.end(), 0.0F) / static_cast<float>(levels.size());
    row_levels.push_back(static_cast<int8_t>(
        std::clamp(level_of(kScalePerDeviation * mean), kLowestRowLevel, kHighestRowLevel)));
  }
}

void fit_channel_levels(const ResidualSizes& residuals, std::span<const int8_t> row_levels,
                        std::span<int32_t> levels) {
  std::vector<float> factors;
  for (const int8_t level : row_levels)
    factors.push_back(level == kLowestRowLevel ? 0 : scale_of_level(-level));
  const auto counted = static_cast<float>(std::ssize(factors) - std::ranges::count(factors, 0));
  if (counted == 0) return;
  for (size_t first = 0; first < levels.size(); first += kChannelMultiple) {
    Lanes sums{};
    const float* sizes = start_of(residuals, first);
    for (const float factor : factors) {
      for (size_t i = 0; i < kChannelMultiple; ++i) sums[i] += sizes[i] * factor;
      sizes += residuals.strip_width;
    }
    for (size_t i = 0; i < kChannelMultiple; ++i)
      levels[first + i] = std::clamp(level_of(kScalePerDeviation * sums[i] / counted), -128, 127);
  }
}

}  // namespace kvtrie
