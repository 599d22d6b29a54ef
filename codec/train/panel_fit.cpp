// The inputs are put nearest first. One Cholesky factor then holds the regression on every depth,
// and rounding the weights during back-substitution lets each make up for the others' errors.

#include "codec/train/panel_fit.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <xtensor/misc/xmanipulation.hpp>
#include <xtensor/views/xview.hpp>

#include "codec/kernels/loops.h"
#include "codec/train/backends/dense_algebra.h"

namespace kvtrie {
namespace {

// The ridge is just above the error of the sums. On SmolLM2, 1e-3 costs 0.03 bits a value.
constexpr double kRidge = 1e-5;
// Features then reach 16 spreads, in steps finer than an f16's.
constexpr double kWordsPerSpread = 2048;
// A byte then holds four spreads. With fewer, their rounding costs bits, and with more, their
// excesses cost time.
constexpr double kBytesPerSpread = 32;
// The largest weight of a place is brought to this, which leaves room for rounding it differently.
constexpr double kAimedByteWeight = 120;
// Rounding the weights may add this share to a residual's variance. It leaves them about 6 bits.
constexpr double kRoundingShare = 0.01;
// With finer weights, sums would wrap or weights of 4 not fit.
constexpr double kFinestStep = 0x1p-13;
// For independent rows, an input costs 1 / rows nats on new text; real rows repeat each other.
constexpr double kOverfitBits = 1.5 * std::numbers::log2e;
constexpr size_t kMostDepths = 8;

using Part = MatrixPart<const double>;

// Adds factor * a' * b to `to`.
void add_product(double factor, Part a, Part b, size_t depth, size_t rows, size_t columns,
                 double* to, size_t to_stride) {
  if (depth == 0) return;
  dense_algebra().add_transposed_product({.rows = rows, .depth = depth, .columns = columns}, factor,
                                         a, b, {.first = to, .stride = to_stride});
}

// Returns the lower Cholesky factor, with the least ridge that makes the matrix positive definite.
Matrix cholesky(const Matrix& symmetric, double ridge) {
  for (;; ridge *= 10) {
    Matrix factor = symmetric;
    for (size_t i = 0; i < factor.shape(0); ++i) factor(i, i) += ridge;
    if (dense_algebra().factorise(factor.data(), factor.shape(0))) return factor;
    if (ridge > 1e6) fail(ErrorKind::kUnsupported, "these rows cannot be fitted");
  }
}

struct Depth {
  size_t inputs = 0;     // from before the panel
  bool has_own = false;  // whether the panel's earlier tiles are inputs too
  Matrix own;            // the factor of what those from before leave
  double bits = 0;       // a value, on new text, apart from a constant
  double cost = 0;       // multiply-adds a value

  size_t own_inputs(size_t place) const { return has_own ? place / kTile * kTile : 0; }
  double residual(size_t place) const {
    double variance = 0;
    for (size_t j = own_inputs(place); j <= place; ++j) variance += own(place, j) * own(place, j);
    return variance;
  }
};

class PanelFit {
 public:
  PanelFit(const PanelMoments& moments, WeightSize weight_size)
      : moments_(moments),
        weight_size_(weight_size),
        features_per_spread_(weight_size == WeightSize::kBytes ? kBytesPerSpread : kWordsPerSpread),
        reach_(moments.reach),
        width_(moments.means.size() - reach_) {
    const size_t count = reach_ + width_;
    Matrix reordered = xt::zeros<double>({count, count});
    for (size_t j = 0; j < count; ++j) {
      for (size_t i = j; i < count; ++i) {
        const auto [low, high] = std::minmax({place_of(i), place_of(j)});
        reordered(i, j) = moments.correlations(low, high);
      }
    }
    // Rounding a feature adds noise to it, as a ridge does.
    factor_ = cholesky(reordered, kRidge + 1 / (12 * features_per_spread_ * features_per_spread_));
    explained_ = xt::transpose(xt::view(factor_, xt::range(reach_, count), xt::all()));
    list_depths();
  }

  const Depth& best(double price) const {
    return *std::ranges::min_element(
        depths_, {}, [&](const Depth& depth) { return depth.bits + price * depth.cost; });
  }

  void append(const Depth& depth, PlanePredictor& plane) {
    if (std::exchange(rounded_, &depth) != &depth) weights_ = round_weights(depth, steps_);
    for (size_t place = 0; place < width_; ++place) {
      const double spread = moments_.spreads[reach_ + place];
      plane.means.push_back(static_cast<float>(moments_.means[reach_ + place]));
      plane.feature_scales.push_back(static_cast<float>(features_per_spread_ / spread));
      plane.sum_scales.push_back(static_cast<float>(steps_[place] * spread / features_per_spread_));
      const int32_t level = level_of(static_cast<float>(spread * std::sqrt(depth.residual(place))));
      plane.levels.push_back(static_cast<int8_t>(std::clamp(level, -128, 127)));
    }
    for (size_t first = 0; first < width_; first += kTile) {
      const size_t inputs = depth.inputs + depth.own_inputs(first);
      plane.depths.push_back(static_cast<uint32_t>(inputs / kTile));
      const size_t start = plane.weights.size();
      plane.weights.resize(start + inputs * kTile);
      for (size_t output = 0; output < kTile; ++output) {
        for (size_t input = 0; input < inputs; ++input) {
          const size_t row = input < depth.inputs ? depth.inputs - 1 - input : input;
          plane.weights[start + weight_index(input, output)] = static_cast<int16_t>(
              std::lrint(weights_(row, first + output) / steps_[first + output]));
        }
      }
    }
  }

 private:
  size_t place_of(size_t index) const { return index < reach_ ? reach_ - 1 - index : index; }

  // Lists the depths from the deepest to none, adding back what each stretch of inputs explained.
  void list_depths() {
    const size_t stretch = (reach_ / kTile + kMostDepths - 1) / kMostDepths * kTile;
    Matrix left = xt::zeros<double>({width_, width_});
    const size_t stride = explained_.shape(0);
    for (size_t end = stride, inputs = reach_;; end = inputs, inputs -= std::min(inputs, stretch)) {
      const Part part{.first = &explained_(inputs, 0), .stride = stride};
      add_product(1, part, part, end - inputs, width_, width_, left.data(), width_);
      depths_.push_back({.inputs = inputs, .has_own = true, .own = cholesky(left, kRidge / 1000)});
      if (inputs == 0) break;
    }
    depths_.push_back({.inputs = 0, .has_own = false, .own = depths_.back().own});
    for (Depth& depth : depths_) {
      for (size_t place = 0; place < width_; ++place) {
        depth.bits += std::log2(depth.residual(place)) / 2 / static_cast<double>(width_);
        depth.cost += static_cast<double>(depth.inputs + depth.own_inputs(place)) /
                      static_cast<double>(width_);
      }
      depth.bits += kOverfitBits * depth.cost / static_cast<double>(moments_.rows);
    }
  }

  // Returns the Cholesky factor of the chosen inputs and then of the panel.
  Matrix factor_for(const Depth& depth) const {
    const size_t inputs = depth.inputs;
    Matrix factor = xt::zeros<double>({inputs + width_, inputs + width_});
    for (size_t j = 0; j < inputs; ++j) {
      std::copy_n(&factor_(j, j), inputs - j, &factor(j, j));
      std::copy_n(&factor_(reach_, j), width_, &factor(inputs, j));
    }
    for (size_t j = 0; j < width_; ++j)
      std::copy_n(&depth.own(j, j), width_ - j, &factor(inputs + j, inputs + j));
    return factor;
  }

  // Returns the weights by input and place, in units of spreads; each is a whole number of its
  // place's steps.
  Matrix round_weights(const Depth& depth, std::vector<double>& steps) const {
    steps.clear();
    const Matrix factor = factor_for(depth);
    const size_t count = factor.shape(0);
    // Entry n is what a step's error meets in the first n inputs.
    std::vector<double> novelty{0};
    for (size_t j = 0; j < count; ++j)
      novelty.push_back(novelty.back() + factor(j, j) * factor(j, j));
    Matrix weights = xt::zeros<double>({count, width_});
    for (size_t place = 0; place < width_; ++place) {
      const size_t inputs = depth.inputs + depth.own_inputs(place);
      const double step =
          std::sqrt(12 * kRoundingShare * depth.residual(place) / (novelty[inputs] + 1));
      steps.push_back(std::max(step, kFinestStep));
      for (size_t j = 0; j < inputs; ++j) weights(j, place) = factor(depth.inputs + place, j);
    }
    Matrix rounded = substituted(factor, weights, steps, INT16_MAX);
    if (weight_size_ == WeightSize::kWords) return rounded;
    for (size_t place = 0; place < width_; ++place) {
      for (size_t j = 0; j < count; ++j)
        steps[place] = std::max(steps[place], std::fabs(rounded(j, place)) / kAimedByteWeight);
    }
    return substituted(factor, weights, steps, INT8_MAX);
  }

  // Solves for the weights by back-substitution, and rounds each to at most `most` steps.
  Matrix substituted(const Matrix& factor, Matrix weights, std::span<const double> steps,
                     double most) const {
    const size_t count = factor.shape(0);
    for (size_t end = count; end > 0; end -= kTile) {
      const size_t first = end - kTile;
      add_product(-1, {.first = &factor(first, first) + kTile, .stride = count},
                  {.first = &weights(first, 0) + kTile, .stride = count}, count - end, kTile,
                  width_, &weights(first, 0), count);
      for (size_t place = 0; place < width_; ++place) {
        for (size_t j = end; j-- > first;) {
          double rest = weights(j, place);
          for (size_t i = j + 1; i < end; ++i) rest -= factor(i, j) * weights(i, place);
          weights(j, place) =
              steps[place] * std::clamp(std::rint(rest / factor(j, j) / steps[place]), -most, most);
        }
      }
    }
    return weights;
  }

  const PanelMoments& moments_;
  WeightSize weight_size_;
  double features_per_spread_;
  size_t reach_;
  size_t width_;
  Matrix factor_;
  Matrix explained_;  // the panel's rows of the factor, as columns
  std::vector<Depth> depths_;
  // This is the last depth that was asked for, since several prices may choose it.
  const Depth* rounded_ = nullptr;
  Matrix weights_;
  std::vector<double> steps_;
};

}  // namespace

void fit_panel(const PanelMoments& moments, std::span<const double> prices, WeightSize weight_size,
               std::span<PlanePredictor> planes) {
  PanelFit fit(moments, weight_size);
  for (size_t i = 0; i < prices.size(); ++i) fit.append(fit.best(prices[i]), planes[i]);
}

double bits_of_panel(const PanelMoments& moments, double price, WeightSize weight_size) {
  const PanelFit fit(moments, weight_size);
  const Depth& depth = fit.best(price);
  return depth.bits + price * depth.cost;
}

}  // namespace kvtrie
