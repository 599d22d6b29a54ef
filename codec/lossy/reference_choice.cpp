#include "codec/lossy/reference_choice.h"

#include <algorithm>
#include <cmath>

namespace kvtrie {
namespace {

constexpr size_t kMostSketchWidth = 768;
// A reference costs about 13 bits. This is what it must take from the scaled, squared error.
constexpr float kLeastSaving = 12;
constexpr size_t kLeastRows = 8;
// Their gains may take half of the bytes that a block has for its streams.
constexpr size_t kMostBands = 32768;

// These are sums of products among a row (x) and its references (a and b).
struct Products {
  float xa, xb, aa, ab, bb;
};

std::array<float, kReferences> least_squares(const Products& p) {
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
void ReferenceChoice::fit_gains(std::span<const Weights> weights, QuantisedRows& result) const {
  const size_t bands = std::min(width_ / kBand, kMostBands);
  std::vector<float> along(bands);
  std::vector<float> sizes(bands);
  std::array<float, kBand> prediction{};
  for (size_t r = 1; r < weights.size(); ++r) {
    for (size_t band = 0; band < bands && weights[r][0] != 0; ++band) {
      prediction.fill(0);
      for (size_t k = 0; k < kReferences; ++k) {
        const size_t other = r - result.rows[r + 1].distances[k];
        const float least = 0.65F * size_of_level(result.rows[other + 1].level);
        const float* const values = &rows_[other * width_ + band * kBand];
        for (size_t i = 0; i < kBand; ++i)
          prediction[i] += std::fabs(values[i]) > least ? weights[r][k] * values[i] : 0;
      }
      along[band] +=
          kernels_.loops.dot(prediction.data(), &rows_[r * width_ + band * kBand], kBand);
      sizes[band] += kernels_.loops.dot(prediction.data(), prediction.data(), kBand);
    }
  }
  for (size_t band = 0; band < bands; ++band) {
    const float scale = scales_[band * kBand];
    if (!(sizes[band] * scale * scale > 4)) break;
    const float gain = 16 * along[band] / sizes[band];
    result.gains.push_back(static_cast<uint8_t>(gain > 0 ? std::min(gain, 32.0F) + 0.5F : 0));
  }
}

void ReferenceChoice::choose(std::span<const float> rows, std::span<const float> variances,
                             float step, QuantisedRows& result) {
  rows_ = rows;
  width_ = variances.size();
  const size_t count = rows.size() / width_;
  if (count < kLeastRows) return;
  scales_.resize(width_);
  for (size_t i = 0; i < width_; ++i) scales_[i] = 1 / std::sqrt(variances[i] + step * step / 4);
  sketch_width_ = std::min(width_, kMostSketchWidth);
  sketches_.resize(count * sketch_width_);
  products_.clear();
  std::vector<Weights> weights(count);
  for (size_t r = 0; r < count; ++r) {
    std::copy_n(&rows[r * width_], sketch_width_, &sketches_[r * sketch_width_]);
    kernels_.loops.scale_row(&sketches_[r * sketch_width_], sketch_width_, scales_.data());
    for (size_t other = 0; other <= r; ++other)
      products_.push_back(kernels_.loops.dot(sketch(r), sketch(other), sketch_width_));
    if (r != 0) weights[r] = search(r, result.rows[r + 1]);
  }
  fit_gains(weights, result);
}

void ReferenceChoice::weigh(const Coefficients& coded, std::span<const uint8_t> gains,
                            QuantisedRow& row) {
  if (row.distances[0] == 0) return;
  const size_t width = gains.size() * kBand;
  scaled_.resize(3 * width);
  const std::array<float*, 3> parts{scaled_.data(), scaled_.data() + width,
                                    scaled_.data() + 2 * width};
  std::copy_n(&rows_[(coded.rows() - 1) * width_], width, parts[0]);
  for (size_t k = 0; k < kReferences; ++k)
    coded.predict({.weights = {16}, .distances = {row.distances[k]}}, gains, {parts[k + 1], width});
  for (float* const part : parts) kernels_.loops.scale_row(part, width, scales_.data());
  const auto dot = [&](size_t a, size_t b) {
    return kernels_.loops.dot(parts[a], parts[b], width);
  };
  const Weights weights = least_squares(
      {.xa = dot(0, 1), .xb = dot(0, 2), .aa = dot(1, 1), .ab = dot(1, 2), .bb = dot(2, 2)});
  for (size_t k = 0; k < kReferences; ++k) {
    const float weight = std::fabs(weights[k]) < 4 ? weights[k] : 0;
    row.weights[k] = static_cast<int8_t>(std::lrint(16 * weight));
    if (row.weights[k] == 0) row.distances[k] = 0;
  }
}

}  // namespace kvtrie
