// This is the range coder, one value at a time, in the words of the spec.

#include <algorithm>
#include <bit>
#include <cmath>

#include "codec/bytes.h"
#include "codec/entropy/frequency_table.h"
#include "codec/kernels/range_coder.h"

namespace kvtrie {
namespace {

struct Context {
  int32_t bucket;  // the one that holds the prediction
  int32_t field;   // the exponent field, less one, of a value with no spare bits
  size_t table;
};

Context context_of(const RowForecast& row, size_t channel) {
  const float prediction = row.predictions[channel];
  const float size =
      std::fabs(prediction) < kLargestPrediction ? std::fabs(prediction) : kLargestPrediction;
  const int32_t level = row.levels[channel] + row.row_level;
  const int32_t spacing = (std::bit_cast<int32_t>(size) >> 23) - 127 - mantissa_bits(row.precision);
  const int32_t grid = std::max({(level >> 2) - 1, spacing, finest_grid(row.precision)});
  const auto steps = static_cast<int32_t>(size * power_of_two(-grid));
  return {.bucket = prediction < 0 ? ~steps : steps,
          .field = grid + field_at_unit_grid(row.precision),
          .table = static_cast<size_t>(std::max(level - 4 * grid - kNarrowestTable, 0))};
}

struct Code {
  uint32_t entry;  // of FrequencyTables::by_symbol
  uint32_t tail;
  int32_t spare_bits;
};

Code code_of(const RowForecast& row, size_t channel, uint16_t pattern) {
  const Context context = context_of(row, channel);
  const int32_t* const entries = &frequency_tables().by_symbol[context.table << kSymbolBits];
  const Code escape{.entry = static_cast<uint32_t>(entries[0]), .tail = pattern, .spare_bits = 0};
  const int bits = mantissa_bits(row.precision);
  const int32_t field = std::max(((pattern & 0x7fff) >> bits) - 1, 0);
  const int32_t spare_bits = field - context.field;
  if (spare_bits < 0 || spare_bits >= kMagnitudeBits - bits) return escape;
  const int32_t magnitude = ((pattern & 0x7fff) - (field << bits)) << spare_bits;
  const int32_t symbol =
      (pattern >= 0x8000 ? ~(magnitude >> 16) : magnitude >> 16) - context.bucket;
  if (symbol <= kEscape || symbol >= -kEscape || entries[symbol - kEscape] == entries[0])
    return escape;
  return {.entry = static_cast<uint32_t>(entries[symbol - kEscape]),
          .tail = static_cast<uint32_t>(magnitude & 0xffff),
          .spare_bits = std::min(spare_bits, 16)};
}

void push(RangeEncoder& coder, size_t lane, uint32_t start, uint32_t frequency, int slot_bits) {
  uint32_t state = coder.states[lane];
  if (state >> (32 - slot_bits) >= frequency) {
    *coder.next_word++ = static_cast<uint16_t>(state);
    state >>= 16;
  }
  coder.states[lane] = ((state / frequency) << slot_bits) + state % frequency + start;
}

void encode_row(const RowForecast& row, const uint8_t* patterns, RangeEncoder& coder) noexcept {
  for (size_t end = row.width; end > 0;) {
    const size_t first = (end - 1) / kLanes * kLanes;
    std::array<Code, kLanes> codes{};
    for (size_t c = first; c < end; ++c) {
      const Code& code = codes[c - first] = code_of(row, c, load<uint16_t>(patterns + 2 * c));
      push(coder, c - first, code.tail, 1U << code.spare_bits, 16);
    }
    for (size_t lane = 0; lane < end - first; ++lane) {
      push(coder, lane, codes[lane].entry >> 12, codes[lane].entry & 0xfff, kSlotBits);
    }
    end = first;
  }
}

void pop(RangeDecoder& coder, size_t lane, uint32_t offset, uint32_t frequency, int slot_bits) {
  uint32_t state = (coder.states[lane] >> slot_bits) * frequency + offset;
  if (state < kLowestState) {
    --coder.words_left;
    state =
        state << 16 | load<uint16_t>(coder.words + 2 * std::max<ptrdiff_t>(coder.words_left, 0));
  }
  coder.states[lane] = state;
}

uint16_t decode_tail(Precision precision, const Context& context, int32_t symbol,
                     RangeDecoder& coder, size_t lane) {
  const uint32_t tail = coder.states[lane] & 0xffff;
  if (symbol == kEscape) {
    pop(coder, lane, 0, 1, 16);
    return static_cast<uint16_t>(tail);
  }
  const int bits = mantissa_bits(precision);
  const int32_t bucket = context.bucket + symbol;
  const uint32_t magnitude = static_cast<uint32_t>(bucket < 0 ? ~bucket : bucket) << 16 | tail;
  const int32_t spare_bits =
      std::max({static_cast<int32_t>(std::bit_width(magnitude)) - 1 - bits, -context.field, 0});
  const uint32_t frequency = 1U << std::min(spare_bits, 16);
  pop(coder, lane, tail & (frequency - 1), frequency, 16);
  const uint32_t size =
      (static_cast<uint32_t>(context.field + spare_bits) << bits) + (magnitude >> spare_bits);
  return static_cast<uint16_t>(bucket < 0 ? size ^ 0x8000 : size);
}

void decode_row(const RowForecast& row, RangeDecoder& coder, uint8_t* patterns) noexcept {
  for (size_t first = 0; first < row.width; first += kLanes) {
    const size_t lanes = std::min(kLanes, row.width - first);
    std::array<Context, kLanes> contexts{};
    std::array<int32_t, kLanes> symbols{};
    for (size_t lane = lanes; lane-- > 0;) {
      contexts[lane] = context_of(row, first + lane);
      const int32_t entry =
          frequency_tables()
              .by_slot[(contexts[lane].table << kSlotBits) + coder.states[lane] % kSlotCount];
      symbols[lane] = entry >> 24;
      pop(coder, lane, entry >> 12 & 0xfff, entry & 0xfff, kSlotBits);
    }
    for (size_t lane = lanes; lane-- > 0;) {
      store(decode_tail(row.precision, contexts[lane], symbols[lane], coder, lane),
            patterns + 2 * (first + lane));
    }
  }
}

}  // namespace

RangeKernels scalar_range_kernels() { return {.encode_row = encode_row, .decode_row = decode_row}; }

}  // namespace kvtrie
