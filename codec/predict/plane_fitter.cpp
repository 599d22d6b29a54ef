#include "codec/predict/plane_fitter.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codec/predict/fitting.h"

namespace kvtrie {
namespace {

// With fewer rows than this, a mean and a level for each channel cost more than they save.
constexpr size_t kRowsForChannels = 8;
// This is what a channel's two gains take in the streams, as measured on real caches.
constexpr float kGainCostBits = 10;

}  // namespace

void PlaneFitter::fit(const PlaneValues& plane, const Distances& distances, const Kernels& kernels,
                      PlaneModel& model, float least_scale_over_mean) {
  kernels_ = &kernels;
  distances_ = &distances;
  model_ = &model;
  rows_ = plane.rows();
  width_ = plane.width();
  standardise(plane);
  fit_weights(plane);
  fit_gains();
  fit_levels(least_scale_over_mean);
}

void PlaneFitter::standardise(const PlaneValues& plane) {
  values_ = scratch_.take(rows_ * width_);
  kernels_->predictor.widen_tamed(plane.value_half(), plane.values(0), values_.size(), values(0));
  const auto rows = static_cast<float>(rows_);
  means_.assign(width_, 0);
  if (rows_ >= kRowsForChannels)
    kernels_->loops.sum_channels(values(0), rows_, width_, means_.data());
  for (float& mean : means_) mean /= rows;
  deviations_.assign(width_, 0);
  kernels_->loops.centre(values(0), rows_, width_, means_.data(), deviations_.data());
  if (rows_ < kRowsForChannels) {
    const float total = std::accumulate(deviations_.begin(), deviations_.end(), 0.0F);
    deviations_.assign(width_, total / static_cast<float>(width_));
  }
  for (float& deviation : deviations_) deviation = std::max(deviation / rows, kLeastDeviation);
}

FitRow PlaneFitter::fit_row(size_t row) const {
  return {.row = values(row),
          .previous = values(row == 0 ? 0 : row - 1),
          .reference = values(row - (*distances_)[row]),
          .previous_weight = static_cast<float>(model_->previous_weights[row]) / kUnitWeight,
          .reference_weight = static_cast<float>(model_->reference_weights[row]) / kUnitWeight};
}

void PlaneFitter::fit_weights(const PlaneValues& plane) {
  model_->row_levels.assign(rows_, 0);
  model_->previous_weights.assign(rows_, 0);
  model_->reference_weights.assign(rows_, 0);
  std::vector<float> factors(width_);
  for (size_t c = 0; c < width_; ++c) factors[c] = 1 / deviations_[c];
  std::vector<float> energies(rows_);
  coded_rows_ = rows_;
  for (size_t r = 0; r < rows_; ++r) {
    kernels_->loops.scale_row(values(r), width_, factors.data());
    const RowProducts sums = kernels_->loops.row_products(fit_row(r), width_);
    energies[r] = sums.xx;
    if (r == 0) continue;
    const size_t reference = r - (*distances_)[r];
    if (sums.xx == energies[reference] &&
        std::equal(plane.row_bytes(r), plane.row_bytes(r + 1), plane.row_bytes(reference))) {
      model_->row_levels[r] = kCopyRow;
      --coded_rows_;
      continue;
    }
    const WeightPair weights =
        solve_pair(energies[r - 1], sums.pr, energies[reference], sums.xp, sums.xr, 0.01F, 0);
    model_->previous_weights[r] = quantise<int8_t>(weights.first * kUnitWeight, -16, 16);
    model_->reference_weights[r] = quantise<int8_t>(weights.second * kUnitWeight, -16, 16);
  }
}

// Gains matter for K, where RoPE turns some channels too fast for an earlier row to help.
void PlaneFitter::fit_gains() {
  std::vector<float> products(width_ * kChannelProducts);
  for (size_t r = 1; r < rows_; ++r) {
    if (!is_copy(r)) kernels_->loops.add_channel_products(fit_row(r), width_, products.data());
  }
  model_->previous_gains.resize(width_);
  model_->reference_gains.resize(width_);
  float octaves_saved = 0;
  for (size_t c = 0; c < width_; ++c) {
    const auto sum = [&](ChannelProduct product) { return products[product_index(c, product)]; };
    const auto error = [&](float p, float r) {
      return sum(kXx) - 2 * (p * sum(kXp) + r * sum(kXr)) + p * p * sum(kPp) +
             2 * p * r * sum(kPr) + r * r * sum(kRr);
    };
    const WeightPair gains = solve_pair(sum(kPp), sum(kPr), sum(kRr), sum(kXp), sum(kXr), 1, 1);
    model_->previous_gains[c] = quantise<int8_t>(gains.first * kUnitGain, -127, 127);
    model_->reference_gains[c] = quantise<int8_t>(gains.second * kUnitGain, -127, 127);
    const float before = error(1, 1);
    const float after = error(static_cast<float>(model_->previous_gains[c]) / kUnitGain,
                              static_cast<float>(model_->reference_gains[c]) / kUnitGain);
    // This approximates log2(before / after), without a libm whose last bit may differ between
    // machines. 2.885 is 2 / ln 2.
    if (before > 0 && after > 0) octaves_saved += 2.885F * (before - after) / (before + after);
  }
  if (octaves_saved / 2 * static_cast<float>(coded_rows_) <
      kGainCostBits * static_cast<float>(width_)) {
    model_->previous_gains.assign(width_, kUnitGain);
    model_->reference_gains.assign(width_, kUnitGain);
  }
}

void PlaneFitter::fit_levels(float least_scale_over_mean) {
  std::vector<float> previous_gains(width_);
  std::vector<float> reference_gains(width_);
  for (size_t c = 0; c < width_; ++c) {
    previous_gains[c] = static_cast<float>(model_->previous_gains[c]) / kUnitGain;
    reference_gains[c] = static_cast<float>(model_->reference_gains[c]) / kUnitGain;
  }
  // The last row goes first, since a residual replaces the row that later ones were predicted from.
  std::vector<float> sums(width_);
  for (size_t r = rows_; r-- > 0;) {
    if (is_copy(r)) continue;
    kernels_->loops.take_residual(fit_row(r), width_, previous_gains.data(), reference_gains.data(),
                                  values(r), sums.data());
  }
  model_->levels.resize(width_);
  model_->means.resize(width_);
  std::vector<float> factors(width_);
  for (size_t c = 0; c < width_; ++c) {
    const float residual = rows_ < kRowsForChannels ? 1 : sums[c] / static_cast<float>(coded_rows_);
    const float scale = std::max(kScalePerDeviation * residual * deviations_[c],
                                 std::fabs(means_[c]) * least_scale_over_mean);
    const int level = std::clamp(level_of(scale), -128, 127);
    model_->levels[c] = static_cast<int8_t>(level);
    model_->means[c] = quantise<int16_t>(means_[c] / mean_step(level), -32767, 32767);
    factors[c] =
        kScalePerDeviation * deviations_[c] / scale_of_level(level) / static_cast<float>(width_);
  }
  for (size_t r = 0; r < rows_; ++r) {
    if (is_copy(r)) continue;
    const int level = level_of(kernels_->loops.dot(values(r), factors.data(), width_));
    model_->row_levels[r] =
        static_cast<int8_t>(std::clamp(level, kLowestRowLevel, kHighestRowLevel));
  }
}

}  // namespace kvtrie
