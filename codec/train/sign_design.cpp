#include "codec/train/sign_design.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace kvtrie {
namespace {

// With fewer pairs of runs for each part, the errors of the equations are much amplified.
constexpr double kPairsForEachPart = 2.7;
constexpr size_t kLeastRuns = 10;
constexpr int kSweeps = 60;

}  // namespace

SignDesign::SignDesign(size_t parts, uint32_t seed)
    : runs_(std::max(kLeastRuns, 2 * static_cast<size_t>(std::ceil(std::sqrt(
                                         kPairsForEachPart * static_cast<double>(parts) / 2))))) {
  std::mt19937 random(seed);
  std::vector<double> signs(runs_, 1);
  std::fill_n(signs.begin(), runs_ / 2, -1);
  // Two parts with the same signs, or with opposite ones, could not be told apart.
  std::set<std::vector<bool>> taken;
  while (signs_.size() < parts) {
    std::ranges::shuffle(signs, random);
    std::vector<bool> pattern(runs_);
    for (size_t run = 0; run < runs_; ++run) pattern[run] = signs[run] == signs[0];
    if (taken.insert(pattern).second) signs_.push_back(signs);
  }
}

std::vector<bool> SignDesign::signs(size_t run) const {
  std::vector<bool> adds(signs_.size());
  for (size_t part = 0; part < adds.size(); ++part) adds[part] = signs_[part][run] > 0;
  return adds;
}

// This is least squares with no negative effect, by coordinate descent on the products that are
// left unexplained. The engine's own noise is new in every run, and is fitted as one more unknown.
std::vector<double> SignDesign::effects(std::vector<float> responses,
                                        const LinearAlgebra& algebra) const {
  const size_t length = responses.size() / runs_;
  const auto runs = static_cast<double>(runs_);
  for (size_t i = 0; i < length; ++i) {
    double sum = 0;
    for (size_t run = 0; run < runs_; ++run) sum += responses[run * length + i];
    for (size_t run = 0; run < runs_; ++run)
      responses[run * length + i] -= static_cast<float>(sum / runs);
  }
  std::vector<float> products(runs_ * runs_);
  algebra.multiply({.rows = runs_, .depth = length, .columns = runs_},
                   {.first = responses.data(), .stride = length},
                   {.first = responses.data(), .stride = length, .transposed = true},
                   {.first = products.data(), .stride = runs_}, false);
  std::vector<double> left(products.begin(), products.end());
  std::vector<double> effects(signs_.size());
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (size_t part = 0; part < effects.size(); ++part) {
      const std::vector<double>& signs = signs_[part];
      double along = 0;
      for (size_t a = 0; a < runs_; ++a)
        along += signs[a] * std::inner_product(signs.begin(), signs.end(), &left[a * runs_], 0.0);
      const double change = std::max(along / (runs * runs), -effects[part]);
      effects[part] += change;
      for (size_t at = 0; at < left.size(); ++at)
        left[at] -= change * signs[at / runs_] * signs[at % runs_];
    }
    double noise = 0;
    for (size_t a = 0; a < runs_; ++a) noise += left[a * (runs_ + 1)] / (runs - 1);
    for (size_t at = 0; at < left.size(); ++at)
      left[at] -= noise * ((at % (runs_ + 1) == 0 ? 1 : 0) - 1 / runs);
  }
  return effects;
}

}  // namespace kvtrie
