#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvtrie {

// These are the range coder's fixed distributions (spec, "Tables"). Table t describes residuals
// whose scale is 2^(t/4) buckets.
constexpr int kNarrowestTable = -12;
constexpr int kWidestTable = 7;
constexpr int kTableCount = kWidestTable - kNarrowestTable + 1;

// A table's frequencies add up to 2^kSlotBits, and a slot is one unit of that. With 10 bits the
// four wide tables, which code nearly everything, take half of a 32 KiB cache.
constexpr int kSlotBits = 10;
constexpr uint32_t kSlotCount = 1U << kSlotBits;

// Symbols run from kEscape to -kEscape - 1; the escape stands for a value that is stored whole.
constexpr int kEscape = -32;
constexpr int kSymbolBits = 6;

struct FrequencyTables {
  // The decoder looks up a table and a slot, and gets symbol << 24 | (slot - start) << 12 |
  // frequency.
  std::array<int32_t, size_t{kTableCount} << kSlotBits> by_slot;
  // The encoder looks up a table and symbol - kEscape, and gets start << 12 | frequency. A symbol
  // that the table lacks has the escape's entry.
  std::array<int32_t, size_t{kTableCount} << kSymbolBits> by_symbol;
};

const FrequencyTables& frequency_tables();

}  // namespace kvtrie
