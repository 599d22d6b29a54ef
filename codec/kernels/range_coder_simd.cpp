// This is the SIMD twin of range_coder_scalar.cpp. Each step runs over all lanes before the next
// begins: the loops are then short enough for the CPU to overlap their long chains of latency.

#include <algorithm>

#include "codec/entropy/frequency_table.h"
#include "codec/kernels/range_coder.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/range_coder_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

struct Context {
  Ints bucket;
  Ints field;
  Ints table;  // times kSlotCount
};

// Levels and grids are held as the bits of the floats 2^(level / 4 - 1) and 2^grid, which spares
// most of the shifts.
HWY_INLINE Ints level_bits(int32_t row_level) { return all((row_level - 4 + 4 * 127) << 21); }

template <Precision kPrecision>
HWY_INLINE Context context_of(const float* predictions, const int32_t* levels, Ints row_level) {
  const auto prediction = hn::LoadU(kF, predictions);
  // Compared as integers, a NaN is above every number.
  const Ints size = hn::Min(hn::BitCast(kI, hn::Abs(prediction)),
                            hn::BitCast(kI, hn::Set(kF, kLargestPrediction)));
  const Ints level = hn::Add(hn::ShiftLeft<21>(hn::LoadU(kI, levels)), row_level);
  const Ints spacing = hn::Sub(size, all(mantissa_bits(kPrecision) << 23));
  const Ints grid =
      hn::And(hn::Max(hn::Max(level, all((finest_grid(kPrecision) + 127) << 23)), spacing),
              all(0xff << 23));
  const auto steps = hn::Mul(hn::BitCast(kF, size), hn::BitCast(kF, hn::Sub(all(254 << 23), grid)));
  const Ints negative = hn::BitCast(kI, hn::VecFromMask(kF, hn::Lt(prediction, hn::Zero(kF))));
  const Ints table = hn::Add(hn::Sub(level, grid), all((4 - kNarrowestTable) << 21));
  return {.bucket = hn::Xor(hn::ConvertInRangeTo(kI, steps), negative),
          .field = hn::Add(hn::ShiftRight<23>(grid), all(field_at_unit_grid(kPrecision) - 127)),
          .table = hn::ShiftRight<21 - kSlotBits>(hn::Max(table, hn::Zero(kI)))};
}

struct Code {
  Ints index;  // in FrequencyTables::by_symbol
  Ints tail;
  Ints spare;
};

template <Precision kPrecision>
HWY_INLINE Code code_of(const Context& context, Ints pattern) {
  constexpr int kBits = mantissa_bits(kPrecision);
  const Ints size = hn::And(pattern, all(0x7fff));
  const Ints field = hn::Max(hn::Sub(hn::ShiftRight<kBits>(size), all(1)), hn::Zero(kI));
  const Ints wanted = hn::Sub(field, context.field);
  const Ints spare = hn::Clamp(wanted, hn::Zero(kI), all(kMagnitudeBits - kBits - 1));
  const Ints magnitude = hn::Shl(hn::Sub(size, hn::ShiftLeft<kBits>(field)), spare);
  const Ints sign = hn::BroadcastSignBit(hn::ShiftLeft<16>(pattern));
  const Ints symbol = hn::Sub(hn::Xor(hn::ShiftRight<16>(magnitude), sign), context.bucket);
  const Mask fits = hn::And(hn::Eq(wanted, spare), hn::Lt(hn::Abs(symbol), all(-kEscape)));
  return {.index = hn::Add(hn::ShiftRight<kSlotBits - kSymbolBits>(context.table),
                           hn::IfThenElseZero(fits, hn::Sub(symbol, all(kEscape)))),
          .tail = hn::And(magnitude, all(0xffff)),
          .spare = hn::Min(spare, all(16))};
}

template <Precision kPrecision, class Lanes>
HWY_INLINE void encode_group(const RowForecast& row, size_t first, Lanes lanes,
                             const uint8_t* patterns, const int32_t* by_symbol,
                             RangeEncoder& coder) {
  auto* const states = reinterpret_cast<int32_t*>(coder.states.data());
  uint16_t* next_word = coder.next_word;
  const float* const predictions = row.predictions + first;
  const int32_t* const levels = row.levels + first;
  const Ints row_level = level_bits(row.row_level);
  alignas(64) int32_t entries[kLanes];
  alignas(64) int32_t tails[kLanes];
  alignas(64) int32_t spares[kLanes];
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    const Code code =
        code_of<kPrecision>(context_of<kPrecision>(predictions + i, levels + i, row_level),
                            load_words(patterns + 2 * (first + i)));
    hn::Store(code.index, kI, entries + i);
    hn::Store(code.tail, kI, tails + i);
    hn::Store(code.spare, kI, spares + i);
  });
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    hn::Store(look_up(by_symbol, entries + i), kI, entries + i);
  });
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    const Mask escapes =
        hn::Lt(hn::Load(kI, entries + i), all(1 << 12));  // only the escape starts at slot 0
    const Ints tail =
        hn::IfThenElse(escapes, load_words(patterns + 2 * (first + i)), hn::Load(kI, tails + i));
    const Ints spare = hn::IfThenZeroElse(escapes, hn::Load(kI, spares + i));
    const Ints frequency = hn::Shl(all(1), spare);
    Ints state = hn::Load(kI, states + i);
    state = spill(state, hn::Gt(frequency, shift_down<16>(state)), next_word);
    hn::Store(hn::Or3(hn::ShiftLeft<16>(shift_down(state, spare)), tail,
                      hn::And(state, hn::Sub(frequency, all(1)))),
              kI, states + i);
  });
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    const Ints state = hn::Load(kI, states + i);
    const Ints frequency = hn::And(hn::Load(kI, entries + i), all(0xfff));
    hn::Store(spill(state, hn::Gt(frequency, shift_down<32 - kSlotBits>(state)), next_word), kI,
              states + i);
  });
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    const Ints entry = hn::Load(kI, entries + i);
    hn::Store(push_symbol<kSlotBits>(hn::Load(kI, states + i), hn::ShiftRight<12>(entry),
                                     hn::And(entry, all(0xfff))),
              kI, states + i);
  });
  coder.next_word = next_word;
}

template <Precision kPrecision>
HWY_FLATTEN void encode(const RowForecast& row, const uint8_t* patterns, RangeEncoder& coder) {
  const int32_t* const by_symbol = frequency_tables().by_symbol.data();
  size_t first = row.width / kLanes * kLanes;
  if (first != row.width)
    encode_group<kPrecision>(row, first, row.width - first, patterns, by_symbol, coder);
  while (first != 0) {
    first -= kLanes;
    encode_group<kPrecision>(row, first, std::integral_constant<size_t, kLanes>(), patterns,
                             by_symbol, coder);
  }
}

// Returns the value whose bucket is known, from the low 16 bits of the state, which gives up those
// it used.
template <Precision kPrecision>
HWY_INLINE Ints take_tail(Ints symbol, Ints predicted_bucket, Ints field, Ints& state) {
  constexpr int kBits = mantissa_bits(kPrecision);
  constexpr hn::Repartition<uint16_t, decltype(kI)> kHalves;
  const Ints bucket = hn::Add(predicted_bucket, symbol);
  const Ints sign = hn::BroadcastSignBit(bucket);
  const Ints magnitude =
      hn::BitCast(kI, hn::OddEven(hn::BitCast(kHalves, hn::ShiftLeft<16>(hn::Xor(bucket, sign))),
                                  hn::BitCast(kHalves, state)));
  // A magnitude that converts exactly has its bit length as its exponent. That of an FP8 does, and
  // that of a wider float does without its low byte, which has no spare bits.
  constexpr int kDropped = kBits < 7 ? 0 : 8;
  const Ints exponent =
      hn::ShiftRight<23>(hn::BitCast(kI, hn::ConvertTo(kF, hn::ShiftRight<kDropped>(magnitude))));
  const Ints spare = hn::Max(hn::Sub(exponent, all(127 - kDropped + kBits)),
                             hn::Max(hn::Neg(field), hn::Zero(kI)));
  const Ints size =
      hn::Add(hn::ShiftLeft<kBits>(hn::Add(field, spare)), shift_down(magnitude, spare));
  const Mask escapes = hn::Eq(symbol, all(kEscape));
  const Ints pattern = hn::IfThenElse(escapes, state, hn::Xor(size, hn::ShiftLeft<15>(sign)));
  const Ints kept = hn::IfThenZeroElse(escapes, hn::Min(spare, all(16)));
  state = hn::Or(hn::Shl(shift_down<16>(state), kept), hn::AndNot(hn::Shl(all(-1), kept), state));
  return pattern;
}

// Far from the start of the words no group can run out of them, and kNearStart is false.
template <Precision kPrecision, bool kNearStart, class Lanes>
HWY_INLINE void decode_group(const RowForecast& row, size_t first, Lanes lanes, RangeDecoder& coder,
                             const int32_t* by_slot, uint8_t* patterns) {
  auto* const states = reinterpret_cast<int32_t*>(coder.states.data());
  const uint8_t* const words = coder.words;
  ptrdiff_t words_left = coder.words_left;
  const float* const predictions = row.predictions + first;
  const int32_t* const levels = row.levels + first;
  const Ints row_level = level_bits(row.row_level);
  alignas(64) int32_t entries[kLanes];
  alignas(64) int32_t buckets[kLanes];
  alignas(64) int32_t fields[kLanes];
  for_each_vector_down(lanes, [&](size_t i) HWY_ATTR {
    const Context context = context_of<kPrecision>(predictions + i, levels + i, row_level);
    hn::Store(hn::OrAnd(context.table, hn::Load(kI, states + i), all(kSlotCount - 1)), kI,
              entries + i);
    hn::Store(context.bucket, kI, buckets + i);
    hn::Store(context.field, kI, fields + i);
  });
  for_each_vector_down(lanes, [&](size_t i) HWY_ATTR {
    const Ints entry = look_up(by_slot, entries + i);
    hn::Store(entry, kI, entries + i);
    hn::Store(hn::Add(hn::Mul(shift_down<kSlotBits>(hn::Load(kI, states + i)),
                              hn::And(entry, all(0xfff))),
                      hn::And(hn::ShiftRight<12>(entry), all(0xfff))),
              kI, states + i);
  });
  const auto refill_all = [&](size_t i) HWY_ATTR {
    hn::Store(refill<kNearStart>(hn::Load(kI, states + i), words, words_left), kI, states + i);
  };
  for_each_vector_down(lanes, refill_all);
  for_each_vector_down(lanes, [&](size_t i) HWY_ATTR {
    Ints state = hn::Load(kI, states + i);
    const Ints pattern =
        take_tail<kPrecision>(hn::ShiftRight<24>(hn::Load(kI, entries + i)),
                              hn::Load(kI, buckets + i), hn::Load(kI, fields + i), state);
    hn::Store(state, kI, states + i);
    store_words(pattern, patterns + 2 * (first + i));
  });
  for_each_vector_down(lanes, refill_all);
  coder.words_left = words_left;
}

template <Precision kPrecision>
HWY_FLATTEN void decode(const RowForecast& row, RangeDecoder& coder, uint8_t* patterns) {
  const int32_t* const by_slot = frequency_tables().by_slot.data();
  for (size_t first = 0; first < row.width; first += kLanes) {
    if (row.width - first >= kLanes && coder.words_left >= static_cast<ptrdiff_t>(2 * kLanes)) {
      decode_group<kPrecision, false>(row, first, std::integral_constant<size_t, kLanes>(), coder,
                                      by_slot, patterns);
    } else {
      decode_group<kPrecision, true>(row, first, std::min(kLanes, row.width - first), coder,
                                     by_slot, patterns);
    }
  }
}

// Both tables are in the order of Precision.
void encode_row(const RowForecast& row, const uint8_t* patterns, RangeEncoder& coder) noexcept {
  static constexpr std::array kEncoders{encode<Precision::kF16>, encode<Precision::kBf16>,
                                        encode<Precision::kE4m3>, encode<Precision::kE5m2>};
  kEncoders[static_cast<size_t>(row.precision)](row, patterns, coder);
}

void decode_row(const RowForecast& row, RangeDecoder& coder, uint8_t* patterns) noexcept {
  static constexpr std::array kDecoders{decode<Precision::kF16>, decode<Precision::kBf16>,
                                        decode<Precision::kE4m3>, decode<Precision::kE5m2>};
  kDecoders[static_cast<size_t>(row.precision)](row, coder, patterns);
}

RangeKernels range_kernels() { return {.encode_row = encode_row, .decode_row = decode_row}; }

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(range_kernels);
RangeKernels simd_range_kernels() { return HWY_DYNAMIC_DISPATCH(range_kernels)(); }
}  // namespace kvtrie
#endif
