#include "codec/train/basis_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvtrie {
namespace {

// Wider groups and a larger joint matrix save bits, and slow restoring.
constexpr uint32_t kUsualGroupTiles = 72;
constexpr uint32_t kMostSquareTiles = 96;
constexpr uint32_t kJoinedTiles = 128;
constexpr size_t kMostSquareWeights = 100'000'000;
// A wide basis has more weights in fewer bytes, as it stores about six bits of each.
constexpr size_t kMostWideWeights = 150'000'000;
// These shares of them go to its groups, and to the stage that joins a few neighbouring groups.
constexpr double kGroupShare = 0.84;
constexpr double kMiddleShare = 0.13;
constexpr size_t kMiddleWays = 4;
// Layers share a wide group as long as it keeps at least this share of its components.
constexpr double kLeastKeptShare = 0.4;
// A profile has a basis for all rows, and three for refinements.
constexpr size_t kBases = 4;
// Those of the widest models come to no more than this without gradients, as their weights are
// bounded.
constexpr size_t kMostBasisBytes = 250'000'000;

// Returns the groups' sizes in tiles. Layers share a group of up to `usual`, and one that is larger
// than `most` is cut into equal parts.
std::vector<uint32_t> plan_groups(std::span<const uint32_t> layers, uint32_t usual, uint32_t most) {
  std::vector<uint32_t> groups;
  for (uint32_t left : layers) {
    if (!groups.empty() && groups.back() + left <= std::min(usual, most)) {
      groups.back() += left;
      continue;
    }
    for (uint32_t parts = (left + most - 1) / most; parts > 0; left -= groups.back())
      groups.push_back(left / parts--);
  }
  return groups;
}

BasisPlan plan_wide(std::span<const uint32_t> layer_tiles, std::span<const BasisPlane> planes) {
  size_t places = 0;
  size_t shape_entries = 0;
  for (const BasisPlane& plane : planes) {
    places += plane.width();
    shape_entries += plane.width() * (plane.head + 1) / 2;
  }
  // Each weight is a multiplication for every token that is restored, so a place has no more of
  // them than in the largest square group. The joint matrix, the shapes and the rounding of the
  // shares must fit in the format's limit too.
  const auto weights =
      static_cast<double>(std::min({kMostWideWeights, places * kMostSquareTiles * kTile,
                                    (kMaxPredictorWeights - shape_entries) * 3 / 4}));
  const double kept_of_group = kGroupShare * weights / static_cast<double>(places * kTile);
  BasisPlan plan{
      .layout = BasisLayout::kWide,
      .group_tiles = plan_groups(layer_tiles,
                                 // Where even the widest group keeps less, it is the best there is.
                                 kept_of_group < kLeastKeptShare * std::ranges::max(layer_tiles)
                                     ? kMaxGroupTiles
                                     : static_cast<uint32_t>(kept_of_group / kLeastKeptShare),
                                 kMaxGroupTiles)};
  const size_t groups = plan.group_tiles.size();
  plan.kept_tiles = static_cast<size_t>(kept_of_group * static_cast<double>(groups));
  if (groups > kMiddleWays) {
    const size_t matrices = (groups + kMiddleWays - 1) / kMiddleWays;
    const double weights_of_each = kMiddleShare * weights / static_cast<double>(matrices);
    const auto tiles = static_cast<size_t>(std::sqrt(weights_of_each) / kTile);
    plan.joins.push_back(
        {.ways = kMiddleWays, .most_tiles = std::min<size_t>(tiles, kJoinedTiles)});
  }
  if (groups > 1) plan.joins.push_back({.most_tiles = kJoinedTiles});
  return plan;
}

}  // namespace

BasisPlan plan_base(std::span<const uint32_t> layer_tiles, std::span<const BasisPlane> planes) {
  const size_t tiles = std::reduce(layer_tiles.begin(), layer_tiles.end());
  const auto most = static_cast<uint32_t>(
      std::min<size_t>(kMostSquareTiles, kMostSquareWeights / kTileWeights / tiles));
  if (std::ranges::max(layer_tiles) > most || tiles * kTile > kMaxSquarePlaces)
    return plan_wide(layer_tiles, planes);
  BasisPlan plan{.group_tiles = plan_groups(layer_tiles, kUsualGroupTiles, most)};
  plan.joins = {{.most_tiles = plan.group_tiles.size() > 1 ? kJoinedTiles : 0}};
  return plan;
}

// What the basis for all rows leaves has little in common between heads. So each is a group, or in
// a wide basis it is all residual.
BasisPlan plan_refinement(const BasisPlan& base, std::span<const BasisPlane> planes) {
  if (base.layout == BasisLayout::kWide)
    return {.layout = base.layout, .group_tiles = base.group_tiles};
  BasisPlan plan{.joins = {{}}};
  for (const BasisPlane& plane : planes)
    plan.group_tiles.insert(plan.group_tiles.end(), plane.width() / plane.head, plane.head / kTile);
  return plan;
}

// A weight of a square basis takes two bytes, and a wide basis is smaller. Each refinement, and
// each shape, has a matrix for each head.
uint64_t most_basis_bytes(size_t width) {
  const size_t joined = std::min(size_t{kJoinedTiles} * kTile, width / 2);
  const size_t grouped =
      std::min(kMostSquareWeights, width * std::min(width, size_t{kMostSquareTiles} * kTile));
  return std::min(kMostBasisBytes,
                  2 * (grouped + joined * joined + 2 * kBases * width * kMaxHead / 2));
}

size_t enough_basis_rows(size_t width) {
  return kRowsForEachJoined * std::min(size_t{kJoinedTiles} * kTile, width / 2);
}

}  // namespace kvtrie
