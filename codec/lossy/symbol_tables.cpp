#include "codec/lossy/symbol_tables.h"

#include <algorithm>
#include <numeric>

namespace kvtrie {
namespace {

constexpr int kSlots = 1 << kCodeSlotBits;

int slots_taken(std::span<const uint16_t> frequencies) {
  return 2 * std::accumulate(frequencies.begin(), frequencies.end(), 0) - frequencies.back();
}

}  // namespace

SymbolTable::SymbolTable(const Frequencies& frequencies) {
  int start = 0;
  int total_size = 0;
  for (int symbol = kEscapeSymbol; symbol <= kLargestSymbol; ++symbol) {
    const int frequency =
        symbol == 0 ? kSlots - slots_taken(frequencies) : frequencies[std::abs(symbol) - 1];
    entries_[symbol - kEscapeSymbol] = {.start = static_cast<uint16_t>(start),
                                        .frequency = static_cast<uint16_t>(frequency)};
    std::fill_n(symbols_.begin() + start, frequency, static_cast<int8_t>(symbol));
    start += frequency;
    total_size += symbol == kEscapeSymbol ? 0 : frequency * std::abs(symbol);
  }
  const int divisor = total_size + kSlots / 4;
  slope_ = static_cast<uint8_t>(std::min((64 * kSlots + divisor / 2) / divisor, UINT8_MAX));
  for (int symbol = kEscapeSymbol; symbol <= kLargestSymbol; ++symbol) {
    Entry& entry = entries_[symbol - kEscapeSymbol];
    entry.nudge = static_cast<int16_t>(
        std::min(256 * (std::abs(symbol) * kSlots - total_size) / divisor, kLargestNudge));
  }
}

SymbolTable SymbolTable::fitted(const SizeCounts& counts) {
  const uint64_t total = std::accumulate(counts.begin(), counts.end(), uint64_t{1});
  Frequencies frequencies{};
  for (size_t size = 1; size < counts.size(); ++size) {
    // Each sign has half of the count. The share is in sixteenths of a slot.
    const uint64_t share = counts[size] * 8 * (kSlots - 2 * counts.size()) / total;
    const bool needed = share >= 1 || size <= 2 || size + 1 == counts.size();
    frequencies[size - 1] = static_cast<uint16_t>(std::max<uint64_t>((share + 8) / 16, needed));
  }
  return SymbolTable(frequencies);
}

SymbolTable SymbolTable::read(ByteReader& in) {
  Frequencies frequencies{};
  for (uint16_t& frequency : frequencies) frequency = in.bounded(uint16_t{kSlots}, "frequency");
  if (frequencies.back() == 0 || slots_taken(frequencies) >= kSlots)
    in.corrupt("a table's frequencies do not add up");
  return SymbolTable(frequencies);
}

void SymbolTable::write(ByteWriter& out) const {
  for (int size = 1; size <= kLargestSymbol + 1; ++size) out.varint(entry(-size).frequency);
}

OwnedBandTables::OwnedBandTables(std::span<const SymbolTable> tables) {
  by_slot_.reserve(tables.size() * kSlots);
  for (size_t t = 0; t < tables.size(); ++t) {
    view_.slopes[t] = tables[t].slope();
    for (int symbol = kEscapeSymbol; symbol <= kLargestSymbol; ++symbol) {
      const SymbolTable::Entry& entry = tables[t].entry(symbol);
      by_symbol_.push_back(entry.start << kCodeSlotBits | entry.frequency);
      for (int offset = 0; offset < entry.frequency; ++offset)
        by_slot_.push_back(symbol * (1 << 24) | offset << kCodeSlotBits | entry.frequency);
    }
  }
  view_.by_slot = by_slot_.data();
  view_.by_symbol = by_symbol_.data();
}

}  // namespace kvtrie
