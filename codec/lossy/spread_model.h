#pragma once

#include <algorithm>

#include "codec/lossy/basis.h"

namespace kvtrie {

// These return the spread with which a coefficient begins a block, and the drift with which a row
// begins.
inline int32_t first_spread(int8_t level) { return 32 * level; }
inline int32_t first_drift(int8_t level, bool is_mean) {
  return -32 * (level + (is_mean ? 16 : 0));
}

// A TileForecast says how each code of a tile is to be coded.
struct TileForecast {
  std::array<int16_t, kTile> tables;
  std::array<int16_t, kTile> shifts;  // the number of low bits that are stored raw
  bool any_shift;
};

// Follows the spread of a block's codes along each row, down each tile and down each coefficient,
// so that text unlike the training text costs what it needs (spec, "Codes"). Spreads are counted in
// 256ths of an octave.
class SpreadModel {
 public:
  void begin_block(const Basis& basis);
  void begin_row(int8_t level);

  // Tiles come in order. Between these two calls, the caller fills in the tile's nudges.
  TileForecast forecast(size_t tile) const {
    const int32_t offset = tile_spreads_[tile] + row_spread_ + 64 * kTableOfOneStep;
    TileForecast result;  // NOLINT(*-member-init)
    int16_t shifts = 0;
    for (size_t i = 0; i < kTile; ++i) {
      const auto wanted = static_cast<int16_t>((spreads_[tile * kTile + i] + offset) >> 6);
      const int16_t table = std::min<int16_t>(std::max<int16_t>(wanted, 0), kHighestChoice);
      const auto above = static_cast<int16_t>(table - kLowestShiftedTable);
      result.shifts[i] = static_cast<int16_t>(std::max<int16_t>(above, 0) >> 2);
      result.tables[i] = static_cast<int16_t>(table - 4 * result.shifts[i]);
      shifts |= result.shifts[i];
    }
    result.any_shift = shifts != 0;
    return result;
  }
  int16_t* nudges(size_t tile) { return &nudges_[tile * kTile]; }
  void end_tile(size_t tile) {
    int16_t sum = 0;
    for (size_t i = 0; i < kTile; ++i) sum = static_cast<int16_t>(sum + nudges(tile)[i]);
    tile_nudges_[tile] = sum;
    row_spread_ += scaled(sum, rate(tile, kSlowestRow));
  }

  // Learns from the row, which has that many tiles.
  void end_row(size_t tiles);

 private:
  static constexpr size_t kSlowestRow = 10;

  // Returns the learning rate, in 2^-14 of a tile's nudges. It averages all that was seen until
  // `seen` reaches `most`. The spec's "Codes" fixes the constants.
  static int32_t rate(size_t seen, size_t most) {
    return 1280 / static_cast<int32_t>(std::min(seen, most) + 2);
  }
  static int32_t scaled(int32_t nudges, int32_t rate) { return (nudges * rate + (1 << 13)) >> 14; }

  std::vector<int32_t> spreads_;
  std::vector<int32_t> tile_spreads_;
  std::vector<uint16_t> tile_rows_;  // how many rows have reached each tile
  std::vector<int16_t> nudges_;
  std::vector<int16_t> tile_nudges_;
  int32_t row_spread_ = 0;  // less the row's step
  bool is_mean_ = true;
};

}  // namespace kvtrie
