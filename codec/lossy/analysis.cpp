#include "codec/lossy/analysis.h"

#include <numeric>

namespace kvtrie {
namespace {

// Rows that reach more than this part of the residual are synthesised apart from the others.
constexpr size_t kLongResidualPart = 8;

size_t whole_products(size_t tiles) {
  return (tiles + kOutputsAtOnce - 1) / kOutputsAtOnce * kOutputsAtOnce;
}

}  // namespace

float* Analysis::begin(const LoadedBasis& basis, size_t rows) {
  basis_ = &basis;
  inverses_ = &basis.inverse_matrices();
  wiring_ = Wiring(basis);
  depths_.assign(rows + 1, 0);
  residual_depths_ = depths_;
  exponents_.resize(depths_.size());
  energies_.resize(depths_.size());
  taken_.assign(depths_.size(), 0);
  stride_ = odd_stride<float>(basis.width());
  values_ = value_store_.take(whole_gangs(rows + 1) * stride_);
  feature_stride_ = odd_stride<int16_t>(wiring_.positions * kTile);
  features_ = feature_store_.take(depths_.size() * feature_stride_);
  return values_.data();
}

float Analysis::unseen(size_t index) const {
  const std::span<const float> seen = row(index);
  return std::max(energies_[index] - kernels_.loops.dot(seen.data(), seen.data(), seen.size()),
                  0.0F);
}

void Analysis::load_row(size_t row, std::span<const uint32_t> place_tiles) {
  const float* const values = &values_[row * stride_];
  exponents_[row] = feature_exponent(energies_[row]);
  kernels_.coefficients.to_features(values, place_tiles.data(), place_tiles.size(),
                                    power_of_two(exponents_[row]),
                                    &features_[row * feature_stride_]);
}

void Analysis::load() {
  std::vector<uint32_t> place_tiles(wiring_.place_tiles);
  std::iota(place_tiles.begin(), place_tiles.end(), 0);
  const size_t count = rows() - 1;
  const std::span<float> mean = values_.subspan(count * stride_, place_tiles.size() * kTile);
  std::ranges::fill(mean, 0);
  for (size_t r = 0; r < count; ++r) {
    energies_[r] =
        kernels_.coefficients.bound_and_sum(&values_[r * stride_], place_tiles.size(), mean.data());
    load_row(r, place_tiles);
  }
  for (float& value : mean) value /= static_cast<float>(count);
  energies_[count] = kernels_.loops.dot(mean.data(), mean.data(), mean.size());
  load_row(count, place_tiles);
}

void Analysis::multiply(size_t matrix, size_t output, std::span<const size_t> rows) {
  const TileMatrix& inverse = (*inverses_)[matrix];
  const MatrixWiring& wires = wiring_.matrices[matrix];
  const size_t joined = basis_->matrices[matrix].joined;
  const size_t outputs = std::min<size_t>(kOutputsAtOnce, inverse.outputs - output);
  SumTargets to_join{};
  SumTargets to_keep{};
  for (size_t tile = output; tile < output + outputs; ++tile) {
    SumTargets& targets = tile < joined ? to_join : to_keep;
    targets.tile_offsets[targets.tiles++] =
        kTile * (tile < joined ? wires.joined_position + tile : wires.tiles[tile - joined]);
  }
  // The last row stands in for those that its gang lacks, and for the gang after it.
  const size_t count = whole_gangs(rows.size()) + kGangRows;
  inputs_.resize(count);
  value_offsets_.resize(count);
  feature_offsets_.resize(count);
  sum_scales_.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const size_t r = rows[std::min(i, rows.size() - 1)];
    value_offsets_[i] = r * stride_;
    feature_offsets_[i] = r * feature_stride_;
    inputs_[i] = &features_[feature_offsets_[i]];
    sum_scales_[i] = power_of_two(-exponents_[r] - kWeightBits);
  }
  WordProduct product{.first_tile = wires.first_position,
                      .tiles = inverse.inputs,
                      .outputs = outputs,
                      .weights = inverse.tiles_at(inverse.weights, 0, output)};
  const auto next = inverse.tiles_at(inverse.weights, 0, output + outputs);
  for (size_t at = 0; at < rows.size(); at += kGangRows) {
    alignas(64) std::array<int32_t, kGangRows * kRowSums> sums{};
    product.rows = &inputs_[at];
    product.upcoming = upcoming_part(next, product.tiles, at / kGangRows);
    kernels_.matrix.add_words(product, sums.data());
    to_join.rows = to_keep.rows = std::min(kGangRows, rows.size() - at);
    to_join.row_offsets = &feature_offsets_[at];
    to_keep.row_offsets = &value_offsets_[at];
    kernels_.transform.sums_to_features(sums.data(), to_join, features_.data());
    kernels_.transform.sums_to_values(&sums[to_join.tiles * kTile], to_keep, &sum_scales_[at],
                                      values_.data());
  }
}

void Analysis::deepen(std::span<const uint32_t> depths) {
  std::vector<std::pair<size_t, size_t>> outputs(rows());  // those that a row lacks, and needs
  std::vector<size_t> wanting;
  for (size_t m = 0; m < wiring_.matrices.size(); ++m) {
    const auto outputs_for = [&](size_t depth) {
      return depth == 0 ? 0
                        : whole_products(basis_->matrices[m].joined +
                                         wiring_.matrices[m].tiles_within(depth));
    };
    for (size_t r = 0; r < rows(); ++r)
      outputs[r] = {outputs_for(depths_[r]), outputs_for(depths[r])};
    for (size_t output = 0; output < basis_->matrices[m].inputs; output += kOutputsAtOnce) {
      wanting.clear();
      for (size_t r = 0; r < rows(); ++r) {
        if (outputs[r].first <= output && output < outputs[r].second) wanting.push_back(r);
      }
      if (!wanting.empty()) multiply(m, output, wanting);
    }
  }
  for (size_t r = 0; r < rows(); ++r) {
    for (uint32_t& tile = depths_[r]; tile < depths[r];) {
      const size_t first = tile;
      if (wiring_.residual_tiles.empty()) tile = depths[r];
      while (tile < depths[r] && basis_->is_residual(tile) == basis_->is_residual(first)) ++tile;
      const std::span<float> run = row(r).subspan(first * kTile);
      if (basis_->is_residual(first)) {
        std::ranges::fill(run, 0);
      } else {
        taken_[r] += kernels_.loops.dot(run.data(), run.data(), run.size());
      }
    }
  }
}

void Analysis::find_residual_of(std::span<const size_t> rows, Synthesis& synthesis,
                                std::span<const int8_t> quick_levels) {
  if (rows.empty()) return;
  synthesis.begin(*basis_, rows.size(), !quick_levels.empty());
  uint32_t deepest = 0;
  for (const size_t r : rows) {
    synthesis.add_row(row(r), quick_levels.empty() ? int8_t{0} : quick_levels[r]);
    deepest = std::max(deepest, depths_[r]);
  }
  synthesis.join();
  const std::span<const uint32_t> tiles = wiring_.residual_tiles;
  for (size_t first = 0, count = 0; first < tiles.size(); first += std::max<size_t>(count, 1)) {
    for (count = 0; count < 4 * kOutputsAtOnce && first + count < tiles.size() &&
                    tiles[first + count] < deepest;)
      ++count;
    if (count == 0) continue;
    float* const synthesised = synthesised_.take(rows.size() * count * kTile).data();
    synthesis.multiply(first, count, synthesised);
    for (size_t i = 0; i < rows.size(); ++i) {
      const size_t r = rows[i];
      const float scale = power_of_two(-exponents_[r]);
      for (size_t t = 0; t < count; ++t) {
        if (tiles[first + t] >= depths_[r]) continue;
        const int16_t* const features = &features_[r * feature_stride_ + (first + t) * kTile];
        std::transform(features, features + kTile, synthesised + (i * count + t) * kTile,
                       &values_[r * stride_ + tiles[first + t] * kTile],
                       [&](int16_t feature, float given) {
                         return static_cast<float>(feature) * scale - given;
                       });
      }
    }
  }
}

void Analysis::find_residual(Synthesis& synthesis, std::span<const int8_t> quick_levels) {
  if (wiring_.residual_tiles.empty()) return;
  std::vector<uint32_t> tiles = wiring_.residual_tiles;
  std::ranges::sort(tiles);
  std::array<std::vector<size_t>, 2> by_length;
  for (size_t r = 0; r < rows(); ++r) {
    if (std::exchange(residual_depths_[r], depths_[r]) != depths_[r] && depths_[r] > tiles.front())
      by_length[depths_[r] > tiles[tiles.size() / kLongResidualPart] ? 1 : 0].push_back(r);
  }
  for (const std::vector<size_t>& rows : by_length) find_residual_of(rows, synthesis, quick_levels);
}

}  // namespace kvtrie
