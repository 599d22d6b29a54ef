#pragma once

#include <array>
#include <vector>

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"
#include "codec/kernels/band_coder.h"

namespace kvtrie {

// These count the symbols of each absolute value, and then the escapes.
using SizeCounts = std::array<uint64_t, kLargestSymbol + 2>;

// A table is the distribution of a lossy block's symbols for one spread (spec, "Codes").
class SymbolTable {
 public:
  struct alignas(8) Entry {
    uint16_t start = 0;
    uint16_t frequency = 0;  // 0 if only the escape can code it
    int16_t nudge = 0;       // how far the symbol is above the usual size, in 256ths of that
  };

  static SymbolTable fitted(const SizeCounts& counts);
  static SymbolTable read(ByteReader& in);
  void write(ByteWriter& out) const;

  const Entry& entry(int symbol) const { return entries_[symbol - kEscapeSymbol]; }
  int symbol_at(uint32_t slot) const { return symbols_[slot]; }
  uint8_t slope() const { return slope_; }

 private:
  // These are the frequencies of each absolute value from 1 on, and then of the escape. They must
  // leave some slots for 0.
  using Frequencies = std::array<uint16_t, kLargestSymbol + 1>;
  explicit SymbolTable(const Frequencies& frequencies);

  std::array<Entry, kTableSymbols> entries_;
  std::array<int8_t, 1 << kCodeSlotBits> symbols_{};
  uint8_t slope_ = 0;
};

// This has all of a basis's tables in the form that the band coder takes.
class OwnedBandTables {
 public:
  explicit OwnedBandTables(std::span<const SymbolTable> tables);
  OwnedBandTables(const OwnedBandTables&) = delete;
  OwnedBandTables& operator=(const OwnedBandTables&) = delete;

  const BandTables& view() const { return view_; }

 private:
  std::vector<int32_t> by_slot_;
  std::vector<int32_t> by_symbol_;
  BandTables view_{};
};

}  // namespace kvtrie
