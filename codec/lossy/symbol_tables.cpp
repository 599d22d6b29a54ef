#include "codec/lossy/symbol_tables.h"

#include <algorithm>
#include <numeric>

namespace kvtrie {
namespace {

constexpr int kSlots = 1 << kSymbolBits;
constexpr int kEscapeBits = 16;

int slots_taken(std::span<const uint16_t> frequencies) {
  return 2 * std::accumulate(frequencies.begin(), frequencies.end(), 0) - frequencies.back();
}

// Returns log2(count) to within 0.01. It uses no libm, so that an encoder chooses alike on every
// machine.
float log2_of(int count) {
  const int whole = std::bit_width(static_cast<uint32_t>(count)) - 1;
  const float part = static_cast<float>(count) / static_cast<float>(1 << whole) - 1;
  return static_cast<float>(whole) + part + 0.346F * part * (1 - part);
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
  const float escape_bits = kSymbolBits + kEscapeBits - log2_of(frequencies.back());
  for (int symbol = kEscapeSymbol; symbol <= kLargestSymbol; ++symbol) {
    Entry& entry = entries_[symbol - kEscapeSymbol];
    entry.nudge = static_cast<int16_t>(
        std::min(256 * (std::abs(symbol) * kSlots - total_size) / (total_size + kSlots / 4), 1024));
    bits_[symbol - kEscapeSymbol] = symbol == kEscapeSymbol || entry.frequency == 0
                                        ? escape_bits
                                        : kSymbolBits - log2_of(entry.frequency);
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

}  // namespace kvtrie
