#include "codec/train/regression.h"

#include <algorithm>
#include <cmath>

#include "codec/train/backends/dense_algebra.h"
#include "codec/train/panel_fit.h"

namespace kvtrie {
namespace {

// Below this share of its mean, a place's spread is lost in the sums of floats.
constexpr double kLeastRelativeSpread = 1e-5;
constexpr double kLeastSpread = 1e-5;

class Moments final : public Regression {
 public:
  explicit Moments(std::span<const Panel> panels)
      : panels_(panels.begin(), panels.end()),
        places_(panels.back().first + panels.back().width),
        sums_(places_) {
    for (const Panel& panel : panels)
      products_.emplace_back(xt::zeros<float>({panel.width, panel.reach + panel.width}));
  }

  void add(std::span<float> rows) override {
    const size_t count = rows.size() / places_;
    if (shift_.empty()) choose_shift(rows);
    for (size_t at = 0; at < rows.size(); at += places_) {
      for (size_t place = 0; place < places_; ++place)
        sums_[place] += rows[at + place] -= shift_[place];
    }
    rows_ += count;
    for (size_t p = 0; p < panels_.size(); ++p) {
      const Panel& panel = panels_[p];
      const size_t inputs = panel.reach + panel.width;
      dense_algebra().multiply({.rows = panel.width, .depth = count, .columns = inputs},
                               {.first = &rows[panel.first], .stride = places_, .transposed = true},
                               {.first = &rows[panel.first - panel.reach], .stride = places_},
                               {.first = products_[p].data(), .stride = inputs}, true);
    }
  }

  void fit(size_t index, std::span<const double> prices, WeightSize weight_size,
           std::span<PlanePredictor> planes) const override {
    fit_panel(moments_of(index), prices, weight_size, planes);
  }

  double bits(size_t index, double price, WeightSize weight_size) const override {
    return bits_of_panel(moments_of(index), price, weight_size);
  }

 private:
  PanelMoments moments_of(size_t index) const {
    const Panel& panel = panels_[index];
    const size_t first = panel.first - panel.reach;
    const size_t count = panel.reach + panel.width;
    PanelMoments moments{.reach = panel.reach,
                         .rows = rows_,
                         .means = std::vector<double>(count),
                         .spreads = std::vector<double>(count),
                         .correlations = Matrix::from_shape({count, count})};
    for (size_t p = 0; p <= index; ++p) {
      const Panel& part = panels_[p];
      for (size_t a = std::max(part.first, first); a < part.first + part.width; ++a) {
        const float* const products =
            &products_[p](a - part.first, first + part.reach - part.first);
        const auto covariance = [&](size_t b) {
          return products[b - first] / static_cast<double>(rows_) - offset(a) * offset(b);
        };
        const double mean = moments.means[a - first] = shift_[a] + offset(a);
        const double spread = moments.spreads[a - first] =
            std::max({std::sqrt(std::max(covariance(a), 0.0)),
                      kLeastRelativeSpread * std::fabs(mean), kLeastSpread});
        for (size_t b = first; b <= a; ++b)
          moments.correlations(b - first, a - first) =
              covariance(b) / spread / moments.spreads[b - first];
      }
    }
    return moments;
  }

  // Products are summed about a rough mean, so that floats are precise enough.
  void choose_shift(std::span<const float> rows) {
    shift_.resize(places_);
    const float share = static_cast<float>(places_) / static_cast<float>(rows.size());
    for (size_t at = 0; at < rows.size(); ++at) shift_[at % places_] += rows[at] * share;
  }

  double offset(size_t place) const { return sums_[place] / static_cast<double>(rows_); }

  std::vector<Panel> panels_;
  size_t places_;
  size_t rows_ = 0;
  std::vector<float> shift_;
  std::vector<double> sums_;
  std::vector<xt::xtensor<float, 2>> products_;  // of each panel's places with its inputs
};

}  // namespace
}  // namespace kvtrie

kvtrie::Regression* kvtrie_make_regression(std::span<const kvtrie::Panel> panels, size_t threads) {
  kvtrie_linear_algebra(threads);
  return new kvtrie::Moments(panels);
}
