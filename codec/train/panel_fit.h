#pragma once

#include <xtensor-blas/xblas.hpp>
#include <xtensor/containers/xtensor.hpp>

#include "codec/profile/predictor.h"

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

// Appends the panel's part to one plane for each price, as Regression::fit describes.
void fit_panel(const PanelMoments& moments, std::span<const double> prices,
               std::span<PlanePredictor> planes);

}  // namespace kvtrie
