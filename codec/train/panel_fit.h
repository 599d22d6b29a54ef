#pragma once

#include <xtensor/containers/xtensor.hpp>
#include <xtensor/generators/xbuilder.hpp>

#include "codec/train/regression.h"

namespace kvtrie {

using Matrix = xt::xtensor<double, 2, xt::layout_type::column_major>;

// These are the statistics of a panel's `reach` inputs, and then of its own places.
struct PanelMoments {
  size_t reach = 0;
  size_t rows = 0;
  std::vector<double> means;
  std::vector<double> spreads;
  Matrix correlations;  // the upper triangle
};

// These do what Regression::fit and Regression::bits describe.
void fit_panel(const PanelMoments& moments, std::span<const double> prices, WeightSize weight_size,
               std::span<PlanePredictor> planes);
double bits_of_panel(const PanelMoments& moments, double price, WeightSize weight_size);

}  // namespace kvtrie
