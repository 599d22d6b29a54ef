#include "codec/lossy/depth_choice.h"

#include <numeric>

#include "codec/lossy/quantised_rows.h"

namespace kvtrie {
namespace {

// A tile whose variance is below this, in squared steps, hardly ever repays its time.
constexpr float kLeastVariance = 0.05F;
// Rounded weights leave about this share of a row's energy that its components seem to have taken.
constexpr float kHiddenShare = 0x1p-14F;
constexpr float kWideHiddenShare = 6e-4F;
// A row that still wants more after this many rounds is unlike the training text, and gets all.
constexpr int kMostRounds = 4;

}  // namespace

void DepthChoice::set_basis(const Basis& basis) {
  basis_ = &basis;
  std::array<float, 256> by_level{};
  for (int level = INT8_MIN; level <= INT8_MAX; ++level)
    by_level[level - INT8_MIN] = size_of_level(2 * level);
  variances_.resize(basis.width());
  std::ranges::transform(basis.spreads, variances_.begin(),
                         [&](int8_t level) { return by_level[level - INT8_MIN]; });
  leftovers_.assign(basis.tiles() + 1, 0);
  strongest_ = tails_ = leftovers_;
  float residual = 0;
  for (size_t tile = basis.tiles(); tile-- > 0;) {
    const float sum =
        std::accumulate(&variances_[tile * kTile], &variances_[tile * kTile] + kTile, 0.0F);
    strongest_[tile] = std::max(strongest_[tile + 1], sum / kTile);
    tails_[tile] = tails_[tile + 1] + sum;
    leftovers_[tile] = leftovers_[tile + 1] + (basis.is_residual(tile) ? 0 : sum);
    residual += basis.is_residual(tile) ? sum : 0;
  }
  for (float& leftover : leftovers_) leftover += residual;
}

float DepthChoice::hidden(const Analysis& analysis, size_t row) const {
  return analysis.energy(row) *
         (basis_->layout == BasisLayout::kWide ? kWideHiddenShare : kHiddenShare);
}

// The mean is added to every row, so a row has that to cancel too. Returns the mean's leftover at
// each depth.
std::vector<float> DepthChoice::mean_leftovers(const Analysis& analysis) const {
  const size_t mean = analysis.rows() - 1;
  std::vector<float> leftovers(basis_->tiles() + 1);
  if (analysis.depth(mean) == 0) return leftovers;
  leftovers.back() = analysis.leftover(mean);
  for (size_t tile = basis_->tiles(); tile-- > 0;) {
    const auto values =
        analysis.row(mean).subspan(tile * kTile, basis_->is_residual(tile) ? 0 : kTile);
    leftovers[tile] =
        std::inner_product(values.begin(), values.end(), values.begin(), leftovers[tile + 1]);
  }
  return leftovers;
}

void DepthChoice::deepen(Analysis& analysis, std::span<const int8_t> levels) const {
  const auto tiles = static_cast<uint32_t>(basis_->tiles());
  const uint32_t unit = tile_unit(*basis_);
  const std::vector<float> of_mean = mean_leftovers(analysis);
  std::vector<uint32_t> depths(analysis.rows());
  for (int round = 1; round <= kMostRounds; ++round) {
    bool grows = false;
    for (size_t r = 0; r < levels.size(); ++r) {
      const uint32_t depth = analysis.depth(r);
      const float energy = analysis.leftover(r) + hidden(analysis, r) + of_mean[depth];
      const float squared_step = size_of_level(2 * levels[r]);
      const float least = kLeastVariance * squared_step * leftovers_[depth];
      const auto wanted = static_cast<uint32_t>(
          std::partition_point(strongest_.begin() + depth, strongest_.end(),
                               [&](float variance) { return variance * energy > least; }) -
          strongest_.begin());
      // A little more is not worth another pass over the weights, unless more is left than rounding
      // would leave.
      const bool is_nearly_done =
          round > 1 && 12 * energy <= squared_step * static_cast<float>((tiles - depth) * kTile);
      if (wanted <= depth + (is_nearly_done ? depth / 8 : 0)) continue;
      depths[r] = round == kMostRounds ? tiles : std::min((wanted + unit - 1) / unit * unit, tiles);
      grows = true;
    }
    if (!grows) return;
    analysis.deepen(depths);
  }
}

void DepthChoice::add_unseen(const Analysis& analysis, std::span<const float> mean,
                             std::span<float> squares) const {
  // These say how many rows end at each depth, and how strong they are there together.
  std::vector<std::pair<float, float>> ending(basis_->tiles() + 1);
  for (size_t r = 0; r + 1 < analysis.rows(); ++r) {
    const uint32_t depth = analysis.depth(r);
    ending[depth].first += 1;
    if (depth != basis_->tiles())
      ending[depth].second += (analysis.unseen(r) + hidden(analysis, r)) / tails_[depth];
  }
  float count = 0;
  float strength = 0;
  for (size_t tile = 0; tile < basis_->tiles(); ++tile) {
    count += ending[tile].first;
    strength += ending[tile].second;
    for (size_t i = tile * kTile; i < (tile + 1) * kTile; ++i)
      squares[i] += std::max(strength * variances_[i] - count * mean[i] * mean[i], 0.0F);
  }
}

}  // namespace kvtrie
