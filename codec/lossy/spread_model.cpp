#include "codec/lossy/spread_model.h"

namespace kvtrie {
namespace {

constexpr size_t kSlowestTile = 30;

}  // namespace

void SpreadModel::begin_block(const Basis& basis) {
  spreads_.resize(basis.width());
  std::ranges::transform(basis.spreads, spreads_.begin(), first_spread);
  tile_spreads_.assign(basis.tiles(), 0);
  tile_rows_.assign(basis.tiles(), 0);
  nudges_.resize(basis.width());
  tile_nudges_.resize(basis.tiles());
  is_mean_ = true;
}

void SpreadModel::begin_row(int8_t level) { row_spread_ = first_drift(level, is_mean_); }

void SpreadModel::end_row(size_t tiles) {
  if (std::exchange(is_mean_, false)) return;
  for (size_t tile = 0; tile < tiles; ++tile)
    tile_spreads_[tile] += scaled(tile_nudges_[tile], rate(tile_rows_[tile]++, kSlowestTile));
  for (size_t i = 0; i < tiles * kTile; ++i) spreads_[i] += (nudges_[i] + 32) >> 6;
}

}  // namespace kvtrie
