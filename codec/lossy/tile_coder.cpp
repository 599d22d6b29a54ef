#include "codec/lossy/tile_coder.h"

#include <algorithm>

#include "codec/entropy/range_code.h"

namespace kvtrie {
namespace {

constexpr size_t kCodeLanes = 4;

// Returns the symbol for a code whose low `shift` bits are stored raw, or the escape if the table
// lacks it.
int symbol_of(int code, int shift, const SymbolTable& table) {
  const int symbol = (code + (1 << shift >> 1)) >> shift;
  const bool listed = std::abs(symbol) <= kLargestSymbol && table.entry(symbol).frequency != 0;
  return listed ? symbol : kEscapeSymbol;
}

// This is rANS, as in the exact codec, but with a table lookup for each symbol.
struct Lanes {
  std::array<uint32_t, kCodeLanes> states{};
  const uint16_t* end = nullptr;  // of the words that are left

  void pop(uint32_t& state, uint32_t offset, uint32_t frequency, int bits) {
    state = (state >> bits) * frequency + offset;
    // A word is taken without a branch, which would often be mispredicted.
    const uint32_t needed = state < kLowestState ? 1 : 0;
    state ^= (state ^ (state << 16 | end[-1])) & (0 - needed);
    end -= needed;
  }

  uint32_t pop_raw(uint32_t& state, int bits) {
    const uint32_t value = state & ((1U << bits) - 1);
    pop(state, 0, 1, bits);
    return value;
  }
};

template <bool kShifted>
void read_tile(const SymbolTable* tables, const TileForecast& forecast, Lanes& shared,
               int16_t* __restrict codes, int16_t* __restrict nudges) {
  Lanes lanes = shared;
#pragma GCC unroll 16
  for (size_t i = 0; i < kTile; ++i) {
    uint32_t& state = lanes.states[i % kCodeLanes];
    const SymbolTable& table = tables[forecast.tables[i]];
    const uint32_t slot = state & ((1U << kCodeSlotBits) - 1);
    int code = table.symbol_at(slot);
    const SymbolTable::Entry& entry = table.entry(code);
    lanes.pop(state, slot - entry.start, entry.frequency, kCodeSlotBits);
    nudges[i] = entry.nudge;
    if (code == kEscapeSymbol) [[unlikely]] {
      code = static_cast<int>(lanes.pop_raw(state, 16));
    } else if constexpr (kShifted) {
      const int shift = forecast.shifts[i];
      code =
          code * (1 << shift) + static_cast<int>(lanes.pop_raw(state, shift)) - (1 << shift >> 1);
    }
    codes[i] = static_cast<int16_t>(code);
  }
  shared = lanes;
}

}  // namespace

template <class Visit>
void TileCoder::for_each_symbol(const Basis& basis, const QuantisedRows& rows, const Visit& visit) {
  model_.begin_block(basis);
  const int16_t* code = rows.codes.data();
  for (const QuantisedRow& row : rows.rows) {
    model_.begin_row(row.level);
    for (size_t tile = 0; tile < row.tiles; ++tile) {
      const TileForecast forecast = model_.forecast(tile);
      for (size_t i = 0; i < kTile; ++i, ++code) {
        const SymbolTable& table = basis.tables[forecast.tables[i]];
        const int symbol = symbol_of(*code, forecast.shifts[i], table);
        model_.nudges(tile)[i] = table.entry(symbol).nudge;
        visit(forecast, i, symbol, *code);
      }
      model_.end_tile(tile);
    }
    model_.end_row(row.tiles);
  }
}

void TileCoder::count(const Basis& basis, const QuantisedRows& rows, std::span<SizeCounts> counts) {
  for_each_symbol(basis, rows, [&](const TileForecast& forecast, size_t i, int, int code) {
    const int shift = forecast.shifts[i];
    const int size = std::abs((code + (1 << shift >> 1)) >> shift);
    ++counts[forecast.tables[i]][std::min(size, kLargestSymbol + 1)];
  });
}

void TileCoder::write(const Basis& basis, const QuantisedRows& rows, ByteWriter& out) {
  ranges_.clear();
  for_each_symbol(basis, rows, [&](const TileForecast& forecast, size_t i, int symbol, int code) {
    const auto add = [&](int start, int frequency, int bits) {
      ranges_.push_back({.start = static_cast<uint16_t>(start),
                         .frequency = static_cast<uint16_t>(frequency),
                         .bits = static_cast<uint8_t>(bits),
                         .lane = static_cast<uint8_t>(i % kCodeLanes)});
    };
    const SymbolTable::Entry& entry = basis.tables[forecast.tables[i]].entry(symbol);
    add(entry.start, entry.frequency, kCodeSlotBits);
    if (const int shift = forecast.shifts[i]; symbol == kEscapeSymbol) {
      add(code, 1, 16);
    } else if (shift != 0) {
      add((code + (1 << shift >> 1)) & ((1 << shift) - 1), 1, shift);
    }
  });
  std::array<uint32_t, kCodeLanes> states{};
  states.fill(kLowestState);
  for (auto range = ranges_.rbegin(); range != ranges_.rend(); ++range) {
    uint32_t& state = states[range->lane];
    if (state >> (32 - range->bits) >= range->frequency) {
      out.u16(static_cast<uint16_t>(state));
      state >>= 16;
    }
    state = (state / range->frequency << range->bits) + state % range->frequency + range->start;
  }
  for (const uint32_t state : states) out.u32(state);
}

void TileCoder::read(const Basis& basis, ByteReader& in, QuantisedRows& rows) {
  Lanes lanes;
  const ByteView words = read_range_code(in, lanes.states);
  // A tile takes at most two words for each code, so with this room they are counted once for each.
  constexpr size_t kRoom = 2 * kTile + 1;
  words_.assign(kRoom + words.size() / 2, 0);
  std::ranges::copy(words, writable_bytes_of(words_).begin() + 2 * kRoom);
  lanes.end = words_.data() + words_.size();
  model_.begin_block(basis);
  int16_t* codes = rows.codes.data();
  for (const QuantisedRow& row : rows.rows) {
    model_.begin_row(row.level);
    for (size_t tile = 0; tile < row.tiles; ++tile, codes += kTile) {
      const TileForecast forecast = model_.forecast(tile);
      if (forecast.any_shift) {
        read_tile<true>(basis.tables.data(), forecast, lanes, codes, model_.nudges(tile));
      } else {
        read_tile<false>(basis.tables.data(), forecast, lanes, codes, model_.nudges(tile));
      }
      model_.end_tile(tile);
      if (lanes.end < words_.data() + kRoom) in.corrupt("its range code ends too early");
    }
    model_.end_row(row.tiles);
  }
  const auto at_rest = [](uint32_t state) { return state == kLowestState; };
  if (lanes.end != words_.data() + kRoom || !std::ranges::all_of(lanes.states, at_rest))
    in.corrupt("its range code does not end where it began");
}

}  // namespace kvtrie
