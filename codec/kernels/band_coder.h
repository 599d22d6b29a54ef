#pragma once

// The band coder codes the codes of a quick lossy block (spec, "Quick lossy blocks"). It is rANS
// with the range coder's 64 lanes, so a whole band of a row is one step. Between the steps it
// learns how far the codes' spread is from what the basis expects. Spreads count 256ths of an
// octave.

#include "codec/kernels/coefficients.h"
#include "codec/kernels/range_coder.h"

namespace kvtrie {

static_assert(kBand == kLanes);

// Table t is for a spread of 2^((t - 14) / 4) steps (spec, "Codes"). For a wider spread, some low
// bits of each code are stored raw, and the rest is its **symbol**.
constexpr size_t kSymbolTables = 25;
constexpr int kTableOfOneStep = 14;
constexpr int kMostShift = 9;
constexpr int kLargestSymbol = 31;
constexpr int kEscapeSymbol = -32;
constexpr int kTableSymbols = kLargestSymbol + 1 - kEscapeSymbol;
constexpr int kCodeSlotBits = 12;
// A code's **choice** is its table, plus four for each raw bit.
constexpr int kHighestChoice = static_cast<int>(kSymbolTables) - 1 + 4 * kMostShift;
constexpr int kLowestShiftedTable = static_cast<int>(kSymbolTables) - 4;
constexpr int kLargestNudge = 1024;

struct BandTables {
  // For each table and slot: symbol << 24 | the slot's offset in its range << 12 | frequency.
  const int32_t* by_slot;
  // For each table and symbol from the escape on: start << 12 | frequency.
  const int32_t* by_symbol;
  // A symbol's **nudge** is slope * (4 * |symbol| + 1) - 256, which is 0 on average.
  alignas(16) std::array<uint8_t, 32> slopes;
};

// This is what has been learnt of one row. The arrays last from row to row.
struct BandModel {
  int32_t* spreads;    // by coefficient
  int32_t* offsets;    // by band
  uint8_t* rows_seen;  // by band
  int32_t drift;
  bool is_mean;  // The row of the mean teaches the later ones nothing.

  int32_t base(size_t band) const { return offsets[band] + drift + 64 * kTableOfOneStep; }

  // Takes the sum of a band's nudges. Each rate averages what has been seen, until it is the
  // slowest.
  void learn(size_t band, int32_t nudges) {
    constexpr size_t kSlowestDrift = 3;
    constexpr size_t kSlowestOffset = 30;
    static constexpr auto kRates = [] {
      std::array<int32_t, kSlowestOffset + 1> rates{};
      for (size_t n = 0; n < rates.size(); ++n) rates[n] = 320 / static_cast<int32_t>(n + 2);
      return rates;
    }();
    const auto change = [&](size_t seen) { return (nudges * kRates[seen] + (1 << 13)) >> 14; };
    drift += change(band < kSlowestDrift ? band : kSlowestDrift);
    if (is_mean) return;
    offsets[band] += change(rows_seen[band]);
    if (rows_seen[band] < kSlowestOffset) ++rows_seen[band];
  }
};

// Each kernel takes one row of `count` codes, in whole tiles.
struct BandKernels {
  // An encoder first makes the choices for all rows in order, and then encodes them last to first.
  void (*choose)(const BandTables&, BandModel, const int16_t* codes, size_t count,
                 uint8_t* choices) noexcept;
  void (*encode)(const BandTables&, const uint8_t* choices, const int16_t* codes, size_t count,
                 RangeEncoder&) noexcept;
  void (*decode)(const BandTables&, BandModel, RangeDecoder&, size_t count,
                 int16_t* codes) noexcept;
};

BandKernels scalar_band_kernels();
BandKernels simd_band_kernels();

}  // namespace kvtrie
