#include "codec/lossy/code_stream.h"

#include <algorithm>

#include "codec/entropy/range_code.h"

namespace kvtrie {
namespace {

constexpr size_t kCodeLanes = 4;
constexpr size_t kMostHeaderBytes = size_t{1} << 16;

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
    const uint32_t slot = state & ((1U << kSymbolBits) - 1);
    int code = table.symbol_at(slot);
    const SymbolTable::Entry& entry = table.entry(code);
    lanes.pop(state, slot - entry.start, entry.frequency, kSymbolBits);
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
void CodeStream::for_each_symbol(const Basis& basis, const QuantisedRows& rows,
                                 const Visit& visit) {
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

void CodeStream::count(const Basis& basis, const QuantisedRows& rows,
                       std::span<SizeCounts> counts) {
  for_each_symbol(basis, rows, [&](const TileForecast& forecast, size_t i, int, int code) {
    const int shift = forecast.shifts[i];
    const int size = std::abs((code + (1 << shift >> 1)) >> shift);
    ++counts[forecast.tables[i]][std::min(size, kLargestSymbol + 1)];
  });
}

void CodeStream::write_headers(const Basis& basis, const QuantisedRows& rows, ByteWriter& out) {
  writer_.clear();
  out.varint(rows.gains.size());
  writer_.put(Stream::kReferenceGain, rows.gains);
  const auto put = [&](Stream stream, auto value) {
    writer_.extend(stream, 1)[0] = static_cast<uint8_t>(value);
  };
  for (const QuantisedRow& row : rows.rows) {
    put(Stream::kRowLevel, row.level);
    put(Stream::kByte0, (row.tiles + tile_unit(basis) - 1) / tile_unit(basis));
    put(Stream::kPreviousWeight, row.weights[0]);
    put(Stream::kReferenceWeight, row.weights[1]);
    for (size_t k = 0; k < kReferences; ++k) {
      if (row.weights[k] != 0) writer_.put_wide(Stream::kDistanceLow, {&row.distances[k], 1});
    }
  }
  writer_.write(out, Packing::kCounts);
}

void CodeStream::read_headers(const Basis& basis, ByteReader& in, QuantisedRows& rows) {
  const size_t bands = in.bounded((basis.width() + kBand - 1) / kBand, "band count");
  reader_.open(in, kMostHeaderBytes);
  const ByteView gains = reader_.take(Stream::kReferenceGain, bands);
  rows.gains.assign(gains.begin(), gains.end());
  const auto take = [&](Stream stream) { return reader_.take(stream, 1)[0]; };
  size_t codes = 0;
  for (size_t r = 0; r < rows.rows.size(); ++r) {
    QuantisedRow& row = rows.rows[r];
    row.level = static_cast<int8_t>(take(Stream::kRowLevel));
    row.tiles =
        std::min(take(Stream::kByte0) * tile_unit(basis), static_cast<uint32_t>(basis.tiles()));
    row.weights = {static_cast<int8_t>(take(Stream::kPreviousWeight)),
                   static_cast<int8_t>(take(Stream::kReferenceWeight))};
    for (size_t k = 0; k < kReferences; ++k) {
      if (row.weights[k] == 0) continue;
      reader_.take_wide(Stream::kDistanceLow, {&row.distances[k], 1});
      if (row.distances[k] == 0 || row.distances[k] >= r)
        in.corrupt("a reference is no earlier row");
    }
    codes += row.width();
  }
  reader_.finish();
  rows.codes.resize(codes);
}

ByteView CodeStream::write(const Basis& basis, const QuantisedRows& rows) {
  bytes_.clear();
  ByteWriter out(bytes_);
  write_headers(basis, rows, out);
  ranges_.clear();
  for_each_symbol(basis, rows, [&](const TileForecast& forecast, size_t i, int symbol, int code) {
    const auto add = [&](int start, int frequency, int bits) {
      ranges_.push_back({.start = static_cast<uint16_t>(start),
                         .frequency = static_cast<uint16_t>(frequency),
                         .bits = static_cast<uint8_t>(bits),
                         .lane = static_cast<uint8_t>(i % kCodeLanes)});
    };
    const SymbolTable::Entry& entry = basis.tables[forecast.tables[i]].entry(symbol);
    add(entry.start, entry.frequency, kSymbolBits);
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
  return bytes_;
}

void CodeStream::read(const Basis& basis, ByteView coded, size_t count, QuantisedRows& rows) {
  ByteReader in(coded, "a block");
  rows.rows.assign(count + 1, {});
  read_headers(basis, in, rows);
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
