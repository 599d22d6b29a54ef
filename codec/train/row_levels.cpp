#include "codec/train/row_levels.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvtrie {
namespace {

constexpr size_t kMostFactors = 512;
constexpr size_t kLeastRowsForEach = 8;
constexpr double kRidge = 0.02;  // of the rows

// The error goes as the square of the step.
double level_for(double log2_energy) { return -4 * log2_energy; }

}  // namespace

ImportanceFit::ImportanceFit(const Basis& basis) {
  for (size_t i = 0; i < std::min(basis.width(), kMostFactors); ++i)
    scales_.push_back(1 / size_of_level(basis.spreads[i]));
}

void ImportanceFit::add(const float* coefficients, size_t age, double energy) {
  if (!(energy > 0) || !std::isfinite(energy)) return;
  samples_.push_back(1);
  for (size_t i = 0; i < scales_.size(); ++i) samples_.push_back(coefficients[i] * scales_[i]);
  // The energy falls about as the age grows, which says nothing of the row.
  samples_.push_back(static_cast<float>(std::log2(energy * static_cast<double>(age))));
}

std::vector<float> ImportanceFit::solve(const LinearAlgebra& algebra) const {
  const size_t inputs = scales_.size() + 1;
  const size_t stride = inputs + 1;
  const size_t rows = samples_.size() / stride;
  if (rows < kLeastRowsForEach * inputs) return {};
  std::vector<float> products(inputs * stride);
  algebra.multiply({.rows = inputs, .depth = rows, .columns = stride},
                   {.first = samples_.data(), .stride = stride, .transposed = true},
                   {.first = samples_.data(), .stride = stride},
                   {.first = products.data(), .stride = stride}, false);
  std::vector<double> normal(inputs * inputs);
  for (size_t a = 0; a < inputs; ++a) {
    std::copy_n(&products[a * stride], inputs, &normal[a * inputs]);
    if (a != 0) normal[a * inputs + a] += kRidge * static_cast<double>(rows);
  }
  const std::vector<double> root = algebra.inverse_root(normal, inputs);
  std::vector<double> factors(inputs);
  for (size_t a = 0; a < inputs; ++a) {
    double along = 0;
    for (size_t b = 0; b < inputs; ++b)
      along += root[a * inputs + b] * products[b * stride + inputs];
    for (size_t b = 0; b < inputs; ++b) factors[b] += along * root[a * inputs + b];
  }
  // The usual row's level is raised as far as keeps the mean energy 1.
  double mean_power = 0;
  factors[0] = 0;
  for (size_t r = 0; r < rows; ++r) {
    const double predicted =
        std::inner_product(factors.begin(), factors.end(), &samples_[r * stride], 0.0);
    mean_power += std::exp2(std::min(predicted, 8.0)) / static_cast<double>(rows);
  }
  std::vector<float> importance{static_cast<float>(level_for(-std::log2(mean_power)))};
  for (size_t i = 1; i < inputs; ++i)
    importance.push_back(static_cast<float>(level_for(factors[i]) * scales_[i - 1]));
  return importance;
}

std::vector<int8_t> levels_by_age(const Sensitivity& sensitivity, std::span<const Probe> probes,
                                  std::span<const double> shares) {
  const Ages ages = sensitivity.ages();
  std::vector<double> sums(ages.end);
  std::vector<double> counts(ages.end);
  for (const Probe& probe : probes) {
    for (size_t age = ages.first; age < ages.end && age + kSinkRows < probe.rows; ++age) {
      sums[age] += sensitivity.relative_energy(probe, probe.rows - 1 - age, shares);
      ++counts[age];
    }
  }
  for (size_t age = ages.first; age < ages.end && probes.empty(); ++age) {
    sums[age] = mean_age_weight(ages) / age_weight(age);
    counts[age] = 1;
  }
  std::vector<int8_t> levels;
  for (size_t age = ages.first; age < ages.end; ++age) {
    double sum = 1e-30;
    double count = 1e-30;
    for (size_t near = age * 2 / 3; near < std::min<size_t>(age * 3 / 2 + 2, ages.end); ++near) {
      sum += sums[near];
      count += counts[near];
    }
    levels.push_back(static_cast<int8_t>(
        std::lround(std::clamp(level_for(std::log2(sum / count)), -32.0, 32.0))));
  }
  return levels;
}

}  // namespace kvtrie
