// This is the SIMD twin of band_coder_scalar.cpp. As in the range coder, each step runs over all
// lanes before the next begins.

#include "codec/kernels/band_coder.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/band_coder_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

constexpr int32_t kSlotMask = (1 << kCodeSlotBits) - 1;
constexpr hn::Rebind<int16_t, decltype(kI)> kCodes;
constexpr hn::Rebind<uint8_t, decltype(kI)> kChoices;

HWY_INLINE Ints choice_of(const int32_t* spreads, Ints base) {
  return hn::Clamp(hn::ShiftRight<6>(hn::Add(hn::LoadU(kI, spreads), base)), hn::Zero(kI),
                   all(kHighestChoice));
}
HWY_INLINE Ints shift_of(Ints choice) {
  return hn::ShiftRight<2>(hn::Max(hn::Sub(choice, all(kLowestShiftedTable)), hn::Zero(kI)));
}
HWY_INLINE Ints table_of(Ints choice) {
  return hn::Sub(choice, hn::ShiftLeft<2>(shift_of(choice)));
}
HWY_INLINE Ints half_of(Ints shift) { return hn::ShiftRight<1>(hn::Shl(all(1), shift)); }
HWY_INLINE Ints symbol_of(Ints code, Ints shift) {
  return hn::Shr(hn::Add(code, half_of(shift)), shift);
}
HWY_INLINE Ints load_codes(const int16_t* codes) {
  return hn::PromoteTo(kI, hn::LoadU(kCodes, codes));
}

HWY_INLINE Ints slope_of(const BandTables& tables, Ints table) {
  constexpr hn::Repartition<uint8_t, decltype(kI)> kBytes;
  const Ints place = hn::And(table, all(15));
  const auto look = [&](size_t first) HWY_ATTR {
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, &tables.slopes[first]), place);
  };
  return hn::And(hn::IfThenElse(hn::Lt(table, all(16)), look(0), look(16)), all(0xff));
}

// Lets the spreads learn from their symbols, and returns the nudges.
HWY_INLINE Ints nudge_spreads(const BandTables& tables, Ints table, Ints symbol, bool is_mean,
                              int32_t* spreads) {
  const Ints size = hn::Or(hn::ShiftLeft<2>(hn::Abs(symbol)), all(1));
  const Ints nudge =
      hn::Min(hn::Sub(hn::Mul(slope_of(tables, table), size), all(256)), all(kLargestNudge));
  if (!is_mean)
    hn::StoreU(hn::Add(hn::LoadU(kI, spreads), hn::ShiftRight<6>(hn::Add(nudge, all(32)))), kI,
               spreads);
  return nudge;
}

// Calls code(first, lanes) for each band. For a whole one, the compiler knows the number of lanes.
template <class Code>
HWY_INLINE void for_each_band(size_t count, const Code& code) {
  size_t first = 0;
  for (; first + kBand <= count; first += kBand)
    code(first, std::integral_constant<size_t, kBand>());
  if (first != count) code(first, count % kBand);
}

HWY_FLATTEN void choose(const BandTables& tables, BandModel model, const int16_t* codes,
                        size_t count, uint8_t* choices) noexcept {
  for_each_band(count, [&](size_t first, auto lanes) HWY_ATTR {
    const Ints base = all(model.base(first / kBand));
    Ints nudges = hn::Zero(kI);
    for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
      const Ints choice = choice_of(model.spreads + first + i, base);
      hn::StoreU(hn::TruncateTo(kChoices, hn::BitCast(kU, choice)), kChoices, choices + first + i);
      const Ints symbol = symbol_of(load_codes(codes + first + i), shift_of(choice));
      nudges = hn::Add(nudges, nudge_spreads(tables, table_of(choice), symbol, model.is_mean,
                                             model.spreads + first + i));
    });
    model.learn(first / kBand, hn::ReduceSum(kI, nudges));
  });
}

template <class Lanes>
HWY_INLINE void encode_band(const int32_t* by_symbol, const uint8_t* choices, const int16_t* codes,
                            Lanes lanes, RangeEncoder& coder) {
  auto* const states = reinterpret_cast<int32_t*>(coder.states.data());
  uint16_t* next_word = coder.next_word;
  const auto choice_at = [&](size_t i) HWY_ATTR {
    return hn::PromoteTo(kI, hn::LoadU(kChoices, choices + i));
  };
  alignas(64) int32_t entries[kLanes];
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    const Ints choice = choice_at(i);
    const Ints symbol = symbol_of(load_codes(codes + i), shift_of(choice));
    const Ints place = hn::IfThenElseZero(hn::Le(hn::Abs(symbol), all(kLargestSymbol)),
                                          hn::Sub(symbol, all(kEscapeSymbol)));
    hn::Store(hn::Add(hn::Mul(table_of(choice), all(kTableSymbols)), place), kI, entries + i);
  });
  Ints has_raw = hn::Zero(kI);
  // Only the escape starts at slot 0, and a symbol with no range needs it too.
  const auto escapes = [&](Ints entry) HWY_ATTR {
    return hn::Or(hn::Le(entry, all(kSlotMask)),
                  hn::Eq(hn::And(entry, all(kSlotMask)), hn::Zero(kI)));
  };
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    const Ints entry = look_up(by_symbol, entries + i);
    hn::Store(entry, kI, entries + i);
    has_raw = hn::Or3(has_raw, shift_of(choice_at(i)), hn::VecFromMask(kI, escapes(entry)));
  });
  if (!hn::AllTrue(kI, hn::Eq(has_raw, hn::Zero(kI)))) {
    for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
      const Ints choice = choice_at(i);
      const Ints entry = hn::Load(kI, entries + i);
      const Mask escaped = escapes(entry);
      if (!hn::AllFalse(kI, escaped)) {
        const Ints escape =
            hn::GatherIndex(kI, by_symbol, hn::Mul(table_of(choice), all(kTableSymbols)));
        hn::Store(hn::IfThenElse(escaped, escape, entry), kI, entries + i);
      }
      const Ints shift = shift_of(choice);
      const Ints bits = hn::IfThenElse(escaped, all(16), shift);
      const Ints raw = hn::Add(load_codes(codes + i), hn::IfThenZeroElse(escaped, half_of(shift)));
      hn::Store(join_bits(make_room(hn::Load(kI, states + i), bits, next_word), raw, bits), kI,
                states + i);
    });
  }
  for_each_vector_up(lanes, [&](size_t i) HWY_ATTR {
    const Ints entry = hn::Load(kI, entries + i);
    const Ints frequency = hn::And(entry, all(kSlotMask));
    Ints state = hn::Load(kI, states + i);
    state = spill(state, hn::Gt(frequency, shift_down<32 - kCodeSlotBits>(state)), next_word);
    hn::Store(push_symbol<kCodeSlotBits>(state, hn::ShiftRight<kCodeSlotBits>(entry), frequency),
              kI, states + i);
  });
  coder.next_word = next_word;
}

HWY_FLATTEN void encode(const BandTables& tables, const uint8_t* choices, const int16_t* codes,
                        size_t count, RangeEncoder& coder) noexcept {
  size_t first = count / kBand * kBand;
  if (first != count)
    encode_band(tables.by_symbol, choices + first, codes + first, count % kBand, coder);
  while (first != 0) {
    first -= kBand;
    encode_band(tables.by_symbol, choices + first, codes + first,
                std::integral_constant<size_t, kBand>(), coder);
  }
}

HWY_FLATTEN void decode(const BandTables& tables, BandModel model, RangeDecoder& coder,
                        size_t count, int16_t* all_codes) noexcept {
  auto* const states = reinterpret_cast<int32_t*>(coder.states.data());
  const uint8_t* const words = coder.words;
  const int32_t* const by_slot = tables.by_slot;
  ptrdiff_t words_left = coder.words_left;
  for_each_band(count, [&](size_t first, auto lanes) HWY_ATTR {
    int32_t* const spreads = model.spreads + first;
    auto* const codes = reinterpret_cast<uint8_t*>(all_codes + first);
    const Ints base = all(model.base(first / kBand));
    alignas(64) int32_t symbols[kLanes];  // at first the places in the tables
    alignas(64) int32_t chosen[kLanes];
    Ints has_raw = hn::Zero(kI);
    for_each_vector_down(lanes, [&](size_t i) HWY_ATTR {
      const Ints choice = choice_of(spreads + i, base);
      const Ints table = table_of(choice);
      has_raw = hn::Or(has_raw, shift_of(choice));
      hn::Store(table, kI, chosen + i);
      hn::Store(
          hn::OrAnd(hn::ShiftLeft<kCodeSlotBits>(table), hn::Load(kI, states + i), all(kSlotMask)),
          kI, symbols + i);
    });
    for_each_vector_down(lanes, [&](size_t i) HWY_ATTR {
      const Ints entry = look_up(by_slot, symbols + i);
      const Ints symbol = hn::ShiftRight<24>(entry);
      hn::Store(symbol, kI, symbols + i);
      store_words(symbol, codes + 2 * i);
      has_raw = hn::Or(has_raw, hn::VecFromMask(kI, hn::Eq(symbol, all(kEscapeSymbol))));
      const Ints state = hn::Add(hn::Mul(shift_down<kCodeSlotBits>(hn::Load(kI, states + i)),
                                         hn::And(entry, all(kSlotMask))),
                                 hn::And(hn::ShiftRight<kCodeSlotBits>(entry), all(kSlotMask)));
      hn::Store(refill<true>(state, words, words_left), kI, states + i);
    });
    if (!hn::AllTrue(kI, hn::Eq(has_raw, hn::Zero(kI)))) {
      for_each_vector_down(lanes, [&](size_t i) HWY_ATTR {
        const Ints shift = shift_of(choice_of(spreads + i, base));
        const Ints symbol = hn::Load(kI, symbols + i);
        const Ints state = hn::Load(kI, states + i);
        const Mask escapes = hn::Eq(symbol, all(kEscapeSymbol));
        const Ints code = hn::IfThenElse(escapes, hn::ShiftRight<16>(hn::ShiftLeft<16>(state)),
                                         hn::Sub(join_bits(symbol, state, shift), half_of(shift)));
        store_words(code, codes + 2 * i);
        hn::Store(symbol_of(code, shift), kI, symbols + i);
        hn::Store(refill<true>(shift_down(state, hn::IfThenElse(escapes, all(16), shift)), words,
                               words_left),
                  kI, states + i);
      });
    }
    Ints nudges = hn::Zero(kI);
    for_each_vector_down(lanes, [&](size_t i) HWY_ATTR {
      nudges =
          hn::Add(nudges, nudge_spreads(tables, hn::Load(kI, chosen + i), hn::Load(kI, symbols + i),
                                        model.is_mean, spreads + i));
    });
    model.learn(first / kBand, hn::ReduceSum(kI, nudges));
  });
  coder.words_left = words_left;
}

BandKernels band_kernels() { return {.choose = choose, .encode = encode, .decode = decode}; }

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(band_kernels);
BandKernels simd_band_kernels() { return HWY_DYNAMIC_DISPATCH(band_kernels)(); }
}  // namespace kvtrie
#endif
