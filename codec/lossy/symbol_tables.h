#pragma once

#include <array>
#include <vector>

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"

namespace kvtrie {

// The tables are the distributions of a lossy block's symbols (spec, "Codes"). Table t is for a
// spread of 2^((t - 14) / 4) steps.
constexpr size_t kSymbolTables = 25;
constexpr int kTableOfOneStep = 14;
constexpr int kLargestSymbol = 31;
constexpr int kEscapeSymbol = -32;
constexpr int kSymbolBits = 12;

// These count the symbols of each absolute value, and then the escapes.
using SizeCounts = std::array<uint64_t, kLargestSymbol + 2>;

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
  // Returns what the symbol costs in bits, for the encoder's choices.
  float bits(int symbol) const { return bits_[symbol - kEscapeSymbol]; }

 private:
  // These are the frequencies of each absolute value from 1 on, and then of the escape. They must
  // leave some slots for 0.
  using Frequencies = std::array<uint16_t, kLargestSymbol + 1>;
  explicit SymbolTable(const Frequencies& frequencies);

  std::array<Entry, 2 * kLargestSymbol + 2> entries_;
  std::array<float, 2 * kLargestSymbol + 2> bits_{};
  std::array<int8_t, 1 << kSymbolBits> symbols_{};
};

}  // namespace kvtrie
