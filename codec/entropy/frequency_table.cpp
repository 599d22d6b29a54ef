#include "codec/entropy/frequency_table.h"

namespace kvtrie {
namespace {

constexpr int kSymbolCount = 1 << kSymbolBits;
using Frequencies = std::array<int32_t, kSymbolCount>;

// Returns the symbol's weight under Student's t with 15 degrees of freedom, which fits real
// residuals and needs no root or logarithm.
constexpr int64_t weight(int table, int symbol) {
  // The spread is 4096 * 15 * scale^2. 61440 is 4096 * 15, and 86889 is that times the square root
  // of 2.
  const int64_t base = (table & 1) != 0 ? 86889 : 61440;
  const int64_t spread = (base << ((table - kNarrowestTable) >> 1)) >> (-kNarrowestTable / 2);
  int64_t power = (spread << 24) / (spread + int64_t{4096} * symbol * symbol);
  for (int squarings = 0; squarings < 3; ++squarings) power = (power * power) >> 24;
  return power;
}

constexpr Frequencies frequencies(int table) {
  int64_t total = 0;
  for (int i = 1; i < kSymbolCount; ++i) total += weight(table, i + kEscape);
  Frequencies result{};
  result[0] = 2;
  int32_t used = result[0];
  for (int i = 1; i < kSymbolCount; ++i) {
    const int symbol = i + kEscape;
    // The share is in sixteenths of a slot. A slot is worth giving to a symbol that deserves an
    // eighth of one.
    const int64_t share = weight(table, symbol) * 16 * (kSlotCount - 8) / total;
    const bool kept = share >= 2 || (symbol >= -2 && symbol <= 2);
    const auto rounded = static_cast<int32_t>((share + 8) / 16);
    result[static_cast<size_t>(i)] = kept && rounded == 0 ? 1 : rounded;
    used += result[static_cast<size_t>(i)];
  }
  result[-kEscape] += static_cast<int32_t>(kSlotCount) - used;
  return result;
}

constexpr FrequencyTables build() {
  FrequencyTables tables{};
  for (size_t t = 0; t < kTableCount; ++t) {
    const Frequencies table = frequencies(static_cast<int>(t) + kNarrowestTable);
    int32_t start = 0;
    for (size_t i = 0; i < table.size(); ++i) {
      tables.by_symbol[(t << kSymbolBits) + i] = table[i] != 0 ? start << 12 | table[i] : table[0];
      for (int32_t offset = 0; offset < table[i]; ++offset) {
        tables.by_slot[(t << kSlotBits) + static_cast<size_t>(start + offset)] =
            (static_cast<int32_t>(i) + kEscape) << 24 | offset << 12 | table[i];
      }
      start += table[i];
    }
  }
  return tables;
}

constexpr FrequencyTables kTables = build();

}  // namespace

const FrequencyTables& frequency_tables() { return kTables; }

}  // namespace kvtrie
