#include <algorithm>
#include <cstdlib>

#include "codec/bytes.h"
#include "codec/kernels/band_coder.h"

namespace kvtrie {
namespace {

constexpr uint32_t kSlotMask = (1U << kCodeSlotBits) - 1;

struct Choice {
  int number;

  int shift() const { return std::max(number - kLowestShiftedTable, 0) >> 2; }
  int table() const { return number - 4 * shift(); }
  int half() const { return 1 << shift() >> 1; }
  int symbol_of(int code) const { return (code + half()) >> shift(); }
};

Choice choice_of(const BandModel& model, size_t index) {
  return {std::clamp((model.spreads[index] + model.base(index / kBand)) >> 6, 0, kHighestChoice)};
}

void learn(const BandTables& tables, BandModel& model, const int16_t* codes, size_t first,
           size_t end) {
  int32_t sum = 0;
  for (size_t i = first; i < end; ++i) {
    const Choice choice = choice_of(model, i);
    const int size = std::abs(choice.symbol_of(codes[i]));
    const int nudge = std::min(tables.slopes[choice.table()] * (4 * size + 1) - 256, kLargestNudge);
    sum += nudge;
    if (!model.is_mean) model.spreads[i] += (nudge + 32) >> 6;
  }
  model.learn(first / kBand, sum);
}

void choose(const BandTables& tables, BandModel model, const int16_t* codes, size_t count,
            uint8_t* choices) noexcept {
  for (size_t first = 0; first < count; first += kBand) {
    const size_t end = std::min(first + kBand, count);
    for (size_t i = first; i < end; ++i)
      choices[i] = static_cast<uint8_t>(choice_of(model, i).number);
    learn(tables, model, codes, first, end);
  }
}

void push(RangeEncoder& coder, size_t lane, uint32_t start, uint32_t frequency, int bits) {
  uint32_t& state = coder.states[lane];
  if (bits != 0 && state >> (32 - bits) >= frequency) {
    *coder.next_word++ = static_cast<uint16_t>(state);
    state >>= 16;
  }
  state = (state / frequency << bits) + state % frequency + start;
}

void encode(const BandTables& tables, const uint8_t* choices, const int16_t* codes, size_t count,
            RangeEncoder& coder) noexcept {
  // Returns the symbol's entry, or 0 if only the escape can code it.
  const auto entry_of = [&](size_t i, int symbol) {
    if (symbol < kEscapeSymbol || symbol > kLargestSymbol) return 0U;
    const auto entry = static_cast<uint32_t>(
        tables.by_symbol[Choice{choices[i]}.table() * kTableSymbols + symbol - kEscapeSymbol]);
    return (entry & kSlotMask) != 0 ? entry : 0U;
  };
  const auto symbol_at = [&](size_t i) {
    const int symbol = Choice{choices[i]}.symbol_of(codes[i]);
    return entry_of(i, symbol) != 0 ? symbol : kEscapeSymbol;
  };
  for (size_t end = count, first = 0; end > 0; end = first) {
    first = (end - 1) / kBand * kBand;
    for (size_t i = first; i < end; ++i) {
      const Choice choice{choices[i]};
      const bool escapes = symbol_at(i) == kEscapeSymbol;
      const int bits = escapes ? 16 : choice.shift();
      const auto raw = static_cast<uint32_t>(escapes ? codes[i] : codes[i] + choice.half());
      push(coder, i - first, raw & ((1U << bits) - 1), 1, bits);
    }
    for (size_t i = first; i < end; ++i) {
      const uint32_t entry = entry_of(i, symbol_at(i));
      push(coder, i - first, entry >> kCodeSlotBits, entry & kSlotMask, kCodeSlotBits);
    }
  }
}

void pop(RangeDecoder& coder, size_t lane, uint32_t offset, uint32_t frequency, int bits) {
  uint32_t& state = coder.states[lane];
  state = (state >> bits) * frequency + offset;
  if (state >= kLowestState) return;
  --coder.words_left;
  state = state << 16 | load<uint16_t>(coder.words + 2 * std::max<ptrdiff_t>(coder.words_left, 0));
}

void decode(const BandTables& tables, BandModel model, RangeDecoder& coder, size_t count,
            int16_t* codes) noexcept {
  for (size_t first = 0; first < count; first += kBand) {
    const size_t end = std::min(first + kBand, count);
    for (size_t i = end; i-- > first;) {
      const auto table = static_cast<uint32_t>(choice_of(model, i).table());
      const int32_t entry =
          tables.by_slot[table << kCodeSlotBits | (coder.states[i - first] & kSlotMask)];
      codes[i] = static_cast<int16_t>(entry >> 24);
      pop(coder, i - first, entry >> kCodeSlotBits & kSlotMask, entry & kSlotMask, kCodeSlotBits);
    }
    for (size_t i = end; i-- > first;) {
      const Choice choice = choice_of(model, i);
      const bool escapes = codes[i] == kEscapeSymbol;
      const int bits = escapes ? 16 : choice.shift();
      const auto raw = static_cast<int>(coder.states[i - first] & ((1U << bits) - 1));
      pop(coder, i - first, 0, 1, bits);
      codes[i] = static_cast<int16_t>(escapes ? raw : codes[i] * (1 << bits) + raw - choice.half());
    }
    learn(tables, model, codes, first, end);
  }
}

}  // namespace

BandKernels scalar_band_kernels() { return {.choose = choose, .encode = encode, .decode = decode}; }

}  // namespace kvtrie
