#include "codec/lossy/quantiser.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvtrie {
namespace {

// These prices decide where a row ends. They are what the bits of a code that is not 0 are worth,
// and the time to decode a tile, in squared steps of error. Codes themselves are the nearest.
// Trading error for bits shrinks rows towards their mean, which the model minds far more than
// noise.
constexpr float kCodePrice = 0.06F;
constexpr float kTilePrice = 0.12F;
// The residual of a wide basis has thousands of tiles that are nearly empty, and ending its rows
// sooner also saves bits at equal KL.
constexpr float kWideTilePrice = 0.21F;
// These bound what a row's importance does to its step level. A row that seems not to matter may
// yet be asked for.
constexpr float kFinestImportance = -32;
constexpr float kCoarsestImportance = 4;
// A block whose error is twice the training text's gets steps that are finer by this many levels,
// up to the bound below. That is more than would undo it, since the model also reads such text in
// ways that the basis does not expect.
constexpr float kOverflowLevels = 28;
constexpr float kMostOverflowLevels = 20;
// Components fit the rows that they were found in better than any others. On SmolLM2-1.7B, new text
// like the training text has about this many times its variance in the residual.
constexpr float kNewResidualFactor = 1.35F;
// The mean's step level differs from the block's by this, before it is lowered by the root of the
// number of rows.
constexpr int kMeanLevel = -12;
// Fewer rows do not repay a mean.
constexpr size_t kLeastRowsForMean = 24;

int8_t as_level(int level) { return static_cast<int8_t>(std::clamp(level, INT8_MIN, INT8_MAX)); }

}  // namespace

// The rows' importance and their references are found from their first coefficients.
void Quantiser::analyse_start(Analysis& analysis, Synthesis& synthesis) {
  const Basis& basis = *basis_;
  const size_t unit = tile_unit(basis);
  const size_t important = basis.depth_for((basis.importance.size() + kTile - 2) / kTile);
  const size_t tiles = (std::max(important, kSketchWidth / kTile) + unit - 1) / unit * unit;
  std::vector depths(analysis.rows(), static_cast<uint32_t>(std::min(tiles, basis.tiles())));
  const bool has_mean = analysis.rows() > kLeastRowsForMean && basis.age_levels.empty();
  depths.back() = has_mean ? static_cast<uint32_t>(basis.tiles()) : 0;
  analysis.deepen(depths);
  if (important == basis.tiles()) analysis.find_residual(synthesis, {});
}

void Quantiser::choose_levels(const Analysis& analysis, Fineness fineness) {
  const Basis& basis = *basis_;
  const size_t count = analysis.rows() - 1;
  levels_.clear();
  for (size_t r = 0; r < count; ++r) {
    int level = fineness.level;
    if (!basis.importance.empty()) {
      const float change = std::inner_product(basis.importance.begin() + 1, basis.importance.end(),
                                              analysis.row(r).begin(), basis.importance[0]);
      // Every other level is fine enough, and saves a bit a row.
      level += 2 * static_cast<int>(
                       std::lrint(std::clamp(change, kFinestImportance, kCoarsestImportance) / 2));
    }
    if (!basis.age_levels.empty()) {
      const size_t age = std::max<size_t>(fineness.last_age + (count - 1 - r), basis.first_age);
      level += basis.age_levels[std::min(age - basis.first_age, basis.age_levels.size() - 1)];
    }
    levels_.push_back(as_level(level));
  }
  // An error in the mean is in every row, and attention does not average it away.
  levels_.push_back(
      as_level(fineness.level + kMeanLevel - 4 * (static_cast<int>(std::bit_width(count)) - 1)));
}

void Quantiser::find_variances(const Analysis& analysis) {
  const size_t count = analysis.rows() - 1;
  std::vector<float> mean(basis_->width());
  std::ranges::copy(analysis.row(count), mean.begin());
  variances_.assign(mean.size(), 0);
  for (size_t r = 0; r < count; ++r) {
    const std::span<const float> row = analysis.row(r);
    kernels_.coefficients.add_squared_differences(row.data(), mean.data(), row.size(),
                                                  variances_.data());
  }
  depths_.add_unseen(analysis, mean, variances_);
  for (float& variance : variances_) variance /= static_cast<float>(count);
}

// A coefficient's error is its own size, or else the step's. So the error of text unlike the
// training text grows with how many weak coefficients it has made strong.
int Quantiser::overflow(int level) const {
  const float most = size_of_level(2 * level) / 8;
  float usual = 0;
  float found = 0;
  for (size_t i = 0; i < basis_->width(); ++i) {
    const float variance = depths_.usual_variances()[i];
    usual +=
        std::min(basis_->is_residual(i / kTile) ? kNewResidualFactor * variance : variance, most);
    found += std::min(variances_[i], most);
  }
  return static_cast<int>(
      std::clamp(kOverflowLevels * (found / usual - 1), 0.0F, kMostOverflowLevels));
}

void Quantiser::code_row(std::span<const float> values, QuantisedRow& row, QuantisedRows& result) {
  const size_t unit = tile_unit(*basis_);
  const size_t tiles = values.size() / kTile;
  kernels_.coefficients.round_row(
      coded_.references(row, result.gains), values.data(), tiles,
      {.inverse_step = 1 / size_of_level(row.level), .code_price = kCodePrice, .unit = unit},
      codes_.data(), savings_.data());
  // The row ends where it has gained the most over being 0.
  const float tile_price = basis_->layout == BasisLayout::kWide ? kWideTilePrice : kTilePrice;
  float gain = 0;
  for (size_t first = 0; first < tiles; first += unit) {
    const size_t count = std::min(unit, tiles - first);
    gain += savings_[first / unit] - tile_price * static_cast<float>(count);
    // Floats lose small gains beside huge ones, so the gain is counted from the best end so far.
    if (gain > 0) {
      gain = 0;
      row.tiles = static_cast<uint32_t>(first + count);
    }
  }
  result.codes.insert(result.codes.end(), codes_.data(), codes_.data() + row.width());
  coded_.add(row, result.gains, codes_.data());
}

void Quantiser::quantise(const Basis& basis, Analysis& analysis, Synthesis& synthesis,
                         Fineness fineness, QuantisedRows& result) {
  basis_ = &basis;
  depths_.set_basis(basis);
  const size_t count = analysis.rows() - 1;
  const auto values_in_all = [&] {
    size_t values = 0;
    for (size_t r = 0; r <= count; ++r) values += analysis.row(r).size();
    return values;
  };
  const auto deepen = [&] {
    depths_.deepen(analysis, std::span(levels_).first(count));
    result.is_quick = values_in_all() >= fineness.least_quick_values;
    analysis.find_residual(synthesis, result.is_quick ? std::span(levels_) : std::span<int8_t>());
  };
  analyse_start(analysis, synthesis);
  choose_levels(analysis, fineness);
  deepen();
  const bool refines = !basis.age_levels.empty();
  if (!refines) find_variances(analysis);
  const int finer = refines ? 0 : overflow(fineness.level);
  if (finer != 0) {
    for (int8_t& level : std::span(levels_).first(count)) level = as_level(level - finer);
    deepen();
  }

  result.rows.assign(count + 1, {.level = levels_.back()});
  for (size_t r = 0; r < count; ++r) result.rows[r + 1].level = levels_[r];
  result.gains.clear();
  result.codes.clear();
  result.codes.reserve(values_in_all());
  savings_.resize(basis.tiles());
  codes_.resize(basis.width());
  coded_.clear(values_in_all());
  code_row(analysis.row(count), result.rows[0], result);
  const std::span<const float> mean = coded_.row(0);
  for (size_t r = 0; r < count; ++r) {
    const std::span<float> row = analysis.row(r);
    kernels_.coefficients.subtract(row.data(), mean.data(), std::min(row.size(), mean.size()));
  }
  if (!refines)
    references_.choose(analysis, variances_, size_of_level(fineness.level - finer), result);
  for (size_t r = 0; r < count; ++r) {
    references_.weigh(coded_, analysis.row(r), result.gains, result.rows[r + 1]);
    code_row(analysis.row(r), result.rows[r + 1], result);
  }
}

}  // namespace kvtrie
