#include "codec/lossy/reference_choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvtrie {
namespace {

// A sketch counts this many for each spread, up to the bound that keeps its products in 32 bits.
constexpr float kSketchUnit = 64;
constexpr float kLargestInSketch = 1600;
// A reference costs about 13 bits. This is what it must take from the scaled, squared error.
constexpr float kLeastSaving = 12;
constexpr size_t kLeastRows = 8;
// Their gains may take half of the bytes that a block has for its streams.
constexpr size_t kMostBands = 32768;

std::array<float, kReferences> least_squares(const ReferenceProducts& p) {
  if (!(p.aa > 0) || p.xa * p.xa < kLeastSaving * p.aa) return {};
  const float left = p.bb - p.ab * p.ab / p.aa;
  const float along = p.xb - p.ab * p.xa / p.aa;
  const float second =
      left > 1e-3F * p.bb && along * along > kLeastSaving * left ? along / left : 0;
  return {(p.xa - second * p.ab) / p.aa, second};
}

}  // namespace

ReferenceChoice::Weights ReferenceChoice::search(size_t row, QuantisedRow& result) {
  const auto product = [&](size_t a, size_t b) {
    return products_[std::max(a, b) * (std::max(a, b) + 1) / 2 + std::min(a, b)];
  };
  const auto best_of = [&](const auto& saving) {
    std::pair<float, size_t> best{0, row - 1};
    for (size_t other = 0; other < row; ++other) best = std::max(best, {saving(other), other});
    return best.second;
  };
  // The 1 keeps a row of next to nothing from seeming to explain much.
  const size_t a = best_of([&](size_t other) {
    return product(row, other) * product(row, other) / (product(other, other) + 1);
  });
  const size_t b = best_of([&](size_t other) {
    const float share = product(a, other) / (product(a, a) + 1);
    const float along = product(row, other) - share * product(row, a);
    return along * along / (std::fabs(product(other, other) - share * product(a, other)) + 1);
  });
  result.distances = {static_cast<uint16_t>(row - a), static_cast<uint16_t>(row - b)};
  return least_squares({.xa = product(row, a),
                        .xb = product(row, b),
                        .aa = product(a, a),
                        .ab = product(a, b),
                        .bb = product(b, b)});
}

// The references are not coded yet, so they stand in with their small values dropped.
void ReferenceChoice::fit_gains(const Analysis& rows, std::span<const Weights> weights,
                                QuantisedRows& result) const {
  AlignedVector<float> along(scales_.size());
  AlignedVector<float> sizes(scales_.size());
  for (size_t r = 1; r < weights.size(); ++r) {
    if (weights[r][0] == 0) continue;
    RowReferences references{};
    std::array<float, kReferences> least{};
    for (size_t k = 0; k < kReferences; ++k) {
      const size_t other = r - result.rows[r + 1].distances[k];
      references.rows[k] = {
          .values = rows.row(other).data(), .tiles = rows.depth(other), .weight = weights[r][k]};
      least[k] = 0.65F * size_of_level(result.rows[other + 1].level);
    }
    kernels_.coefficients.add_gain_products(references, least, rows.row(r).data(), rows.depth(r),
                                            along.data(), sizes.data());
  }
  for (size_t first = 0; first + kBand <= scales_.size() && result.gains.size() < kMostBands;
       first += kBand) {
    const auto of_band = [&](const AlignedVector<float>& sums) {
      return std::accumulate(&sums[first], &sums[first] + kBand, 0.0F);
    };
    const float size = of_band(sizes);
    if (!(size * scales_[first] * scales_[first] > 4)) break;
    const float gain = 16 * of_band(along) / size;
    result.gains.push_back(static_cast<uint8_t>(gain > 0 ? std::min(gain, 32.0F) + 0.5F : 0));
  }
}

void ReferenceChoice::choose(const Analysis& rows, std::span<const float> variances, float step,
                             QuantisedRows& result) {
  const size_t count = rows.rows() - 1;
  if (count < kLeastRows) return;
  scales_.resize(variances.size());
  std::ranges::transform(variances, scales_.begin(),
                         [&](float variance) { return 1 / std::sqrt(variance + step * step / 4); });
  const size_t width = std::min(scales_.size(), kSketchWidth);
  sketches_.resize(count * width);
  products_.clear();
  std::vector<Weights> weights(count);
  for (size_t r = 0; r < count; ++r) {
    int16_t* const sketch = &sketches_[r * width];
    std::ranges::transform(rows.row(r).first(width), scales_, sketch, [](float value, float scale) {
      return static_cast<int16_t>(
          std::min(std::max(value * scale * kSketchUnit, -kLargestInSketch), kLargestInSketch));
    });
    for (size_t other = 0; other <= r; ++other) {
      const int32_t product = kernels_.strip.dot(sketch, &sketches_[other * width], width);
      products_.push_back(static_cast<float>(product) / (kSketchUnit * kSketchUnit));
    }
    if (r != 0) weights[r] = search(r, result.rows[r + 1]);
  }
  fit_gains(rows, weights, result);
}

void ReferenceChoice::weigh(const Coefficients& coded, std::span<const float> values,
                            std::span<const uint8_t> gains, QuantisedRow& row) const {
  if (row.distances[0] == 0) return;
  const Weights weights = least_squares(kernels_.coefficients.reference_products(
      coded.references({.weights = {16, 16}, .distances = row.distances}, gains), values.data(),
      scales_.data(), std::min(values.size(), gains.size() * kBand) / kTile));
  for (size_t k = 0; k < kReferences; ++k) {
    const float weight = std::fabs(weights[k]) < 4 ? weights[k] : 0;
    row.weights[k] = static_cast<int8_t>(std::lrint(16 * weight));
    if (row.weights[k] == 0) row.distances[k] = 0;
  }
}

}  // namespace kvtrie
