// The twin of range_coder_scalar.cpp. Each step runs over all lanes before the next begins: the
// loops are then short enough for the CPU to overlap their long chains of latency.

#include <algorithm>
#include <bit>

#include "codec/block_shape.h"
#include "codec/entropy/frequency_table.h"
#include "codec/kernels/range_coder.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/range_coder_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<int32_t, 16> kI;
constexpr hn::RebindToUnsigned<decltype(kI)> kU;
constexpr hn::RebindToFloat<decltype(kI)> kF;
constexpr hn::Rebind<uint16_t, decltype(kI)> kWords;
constexpr hn::Repartition<uint8_t, decltype(kWords)> kWordBytes;
constexpr size_t kStep = hn::MaxLanes(kI);
using Ints = hn::Vec<decltype(kI)>;
using Mask = hn::Mask<decltype(kI)>;

HWY_INLINE Ints all(int32_t value) { return hn::Set(kI, value); }

template <int kBits>
HWY_INLINE Ints shift_down(Ints v) {
  return hn::BitCast(kI, hn::ShiftRight<kBits>(hn::BitCast(kU, v)));
}

HWY_INLINE Ints shift_down(Ints v, Ints bits) {
  return hn::BitCast(kI, hn::Shr(hn::BitCast(kU, v), hn::BitCast(kU, bits)));
}

HWY_INLINE Ints load_words(const uint8_t* bytes) {
  return hn::PromoteTo(kI, hn::BitCast(kWords, hn::LoadU(kWordBytes, bytes)));
}

HWY_INLINE void store_words(Ints v, uint8_t* bytes) {
  hn::StoreU(hn::BitCast(kWordBytes, hn::TruncateTo(kWords, hn::BitCast(kU, v))), kWordBytes, bytes);
}

#if HWY_TARGET == HWY_AVX2
// AVX2 has no expanding load. For each set of lanes, the byte shuffle that deals them words.
alignas(32) constexpr auto kDealWords = [] {
  std::array<uint32_t, size_t{256} * 8> shuffles{};
  for (uint32_t lanes = 0; lanes < 256; ++lanes) {
    for (uint32_t lane = 0, word = 0; lane < 8; ++lane) {
      shuffles[lanes * 8 + lane] =
          (lanes >> lane & 1) != 0 ? 0x80800100 + 0x0202 * word++ : 0x80808080;
    }
  }
  return shuffles;
}();
#endif

template <bool kNearStart>
HWY_INLINE Ints refill(Ints state, const uint8_t* words, ptrdiff_t& words_left) {
  const Mask low = hn::Eq(shift_down<16>(state), hn::Zero(kI));
  const uint64_t lanes = hn::BitsFromMask(kI, low);
  words_left -= std::popcount(lanes);
  const uint8_t* const next = words + 2 * (kNearStart ? std::max<ptrdiff_t>(words_left, 0) : words_left);
#if HWY_TARGET == HWY_AVX2
  const Ints dealt =
      hn::TableLookupBytesOr0(hn::LoadDup128(hn::Repartition<uint8_t, decltype(kI)>(), next),
                              hn::BitCast(kI, hn::Load(kU, &kDealWords[lanes * 8])));
#else
  const Ints dealt = hn::Expand(load_words(next), low);
#endif
  return hn::Or(hn::Shl(state, hn::IfThenElseZero(low, all(16))), dealt);
}

HWY_INLINE Ints spill(Ints state, Mask high, uint16_t*& next_word) {
  store_words(hn::Compress(state, high), reinterpret_cast<uint8_t*>(next_word));
  next_word += hn::CountTrue(kI, high);
  return shift_down(state, hn::IfThenElseZero(high, all(16)));
}

// Replaces indices by the table's entries. Below AVX-512, scalar loads beat the gather instruction.
HWY_INLINE void look_up(const int32_t* table, int32_t* entries, size_t count) {
  for (size_t i = count; i > 0;) {
    i -= kChannelMultiple;
    if constexpr (kStep == kChannelMultiple) {
      hn::Store(hn::GatherIndex(kI, table, hn::Load(kI, entries + i)), kI, entries + i);
    } else {
      volatile int32_t* const run = entries + i;  // keeps the compiler from vectorising the loop
      HWY_UNROLL(16)
      for (size_t j = kChannelMultiple; j-- > 0;) run[j] = table[static_cast<uint32_t>(run[j])];
    }
  }
}

struct Context {
  Ints bucket;
  Ints field;
  Ints table;  // times kSlotCount
};

// Levels and grids are held as the bits of the floats 2^(level / 4 - 1) and 2^grid, which spares
// most of the shifts.
HWY_INLINE Ints level_bits(int32_t row_level) { return all((row_level - 4 + 4 * 127) << 21); }

template <Half kHalf>
HWY_INLINE Context context_of(const float* predictions, const int32_t* levels, Ints row_level) {
  const auto prediction = hn::LoadU(kF, predictions);
  // Compared as integers, a NaN is above every number.
  const Ints size =
      hn::Min(hn::BitCast(kI, hn::Abs(prediction)), hn::BitCast(kI, hn::Set(kF, kLargestPrediction)));
  const Ints level = hn::Add(hn::ShiftLeft<21>(hn::LoadU(kI, levels)), row_level);
  const Ints spacing = hn::Sub(size, all(mantissa_bits(kHalf) << 23));
  const Ints grid = hn::And(hn::Max(hn::Max(level, all((finest_grid(kHalf) + 127) << 23)), spacing),
                            all(0xff << 23));
  const auto steps = hn::Mul(hn::BitCast(kF, size), hn::BitCast(kF, hn::Sub(all(254 << 23), grid)));
  const Ints negative = hn::BitCast(kI, hn::VecFromMask(kF, hn::Lt(prediction, hn::Zero(kF))));
  const Ints table = hn::Add(hn::Sub(level, grid), all((4 - kNarrowestTable) << 21));
  return {.bucket = hn::Xor(hn::ConvertInRangeTo(kI, steps), negative),
          .field = hn::Add(hn::ShiftRight<23>(grid), all(field_at_unit_grid(kHalf) - 127)),
          .table = hn::ShiftRight<21 - kSlotBits>(hn::Max(table, hn::Zero(kI)))};
}

// Divides a state below frequency * 2^22 by the frequency. The float quotient is off by at most 1.
HWY_INLINE Ints push_symbol(Ints state, Ints start, Ints frequency) {
  const auto half_state = hn::ConvertTo(kF, shift_down<1>(state));
  const auto ratio = hn::Div(hn::Add(half_state, half_state), hn::ConvertTo(kF, frequency));
  Ints quotient = hn::ConvertInRangeTo(kI, ratio);
  const Ints remainder = hn::Sub(state, hn::Mul(quotient, frequency));
  quotient = hn::Add(quotient, hn::BroadcastSignBit(remainder));
  quotient = hn::Sub(quotient, hn::VecFromMask(kI, hn::Ge(remainder, frequency)));
  return hn::Add(hn::Add(state, start), hn::Mul(quotient, hn::Sub(all(kSlotCount), frequency)));
}

template <Half kHalf>
void encode(const RowForecast& forecast, const uint8_t* patterns, RangeEncoder& coder) {
  constexpr int kBits = mantissa_bits(kHalf);
  const RowForecast row = forecast;
  const int32_t* const by_symbol = frequency_tables().by_symbol.data();
  auto* const states = reinterpret_cast<int32_t*>(coder.states.data());
  uint16_t* next_word = coder.next_word;
  alignas(64) int32_t entries[kLanes];
  alignas(64) int32_t tails[kLanes];
  alignas(64) int32_t spares[kLanes];
  for (size_t end = row.width; end > 0;) {
    const size_t first = (end - 1) / kLanes * kLanes;
    const size_t lanes = end - first;
    for (size_t i = 0; i < lanes; i += kStep) {
      const Context context = context_of<kHalf>(row.predictions + first + i, row.levels + first + i,
                                                level_bits(row.row_level));
      const Ints pattern = load_words(patterns + 2 * (first + i));
      const Ints size = hn::And(pattern, all(0x7fff));
      const Ints field = hn::Max(hn::Sub(hn::ShiftRight<kBits>(size), all(1)), hn::Zero(kI));
      const Ints wanted = hn::Sub(field, context.field);
      const Ints spare = hn::Clamp(wanted, hn::Zero(kI), all(kMagnitudeBits - kBits - 1));
      const Ints magnitude = hn::Shl(hn::Sub(size, hn::ShiftLeft<kBits>(field)), spare);
      const Ints sign = hn::BroadcastSignBit(hn::ShiftLeft<16>(pattern));
      const Ints symbol = hn::Sub(hn::Xor(hn::ShiftRight<16>(magnitude), sign), context.bucket);
      const Mask fits = hn::And(hn::Eq(wanted, spare), hn::Lt(hn::Abs(symbol), all(-kEscape)));
      const Ints index = hn::Add(hn::ShiftRight<kSlotBits - kSymbolBits>(context.table),
                                 hn::IfThenElseZero(fits, hn::Sub(symbol, all(kEscape))));
      const Ints entry = hn::GatherIndex(kI, by_symbol, index);
      // Only the escape starts at slot 0, and its entry is the same in every table.
      const Mask escapes = hn::Lt(entry, all(1 << 12));
      hn::Store(hn::IfThenElse(escapes, all(by_symbol[0]), entry), kI, entries + i);
      hn::Store(hn::IfThenElse(escapes, pattern, hn::And(magnitude, all(0xffff))), kI, tails + i);
      hn::Store(hn::IfThenZeroElse(escapes, hn::Min(spare, all(16))), kI, spares + i);
    }
    for (size_t i = 0; i < lanes; i += kStep) {
      const Ints spare = hn::Load(kI, spares + i);
      const Ints frequency = hn::Shl(all(1), spare);
      Ints state = hn::Load(kI, states + i);
      state = spill(state, hn::Ge(shift_down<16>(state), frequency), next_word);
      hn::Store(hn::Or3(hn::ShiftLeft<16>(shift_down(state, spare)), hn::Load(kI, tails + i),
                        hn::And(state, hn::Sub(frequency, all(1)))),
                kI, states + i);
    }
    for (size_t i = 0; i < lanes; i += kStep) {
      const Ints entry = hn::Load(kI, entries + i);
      const Ints frequency = hn::And(entry, all(0xfff));
      Ints state = hn::Load(kI, states + i);
      state = spill(state, hn::Ge(shift_down<32 - kSlotBits>(state), frequency), next_word);
      hn::Store(push_symbol(state, hn::ShiftRight<12>(entry), frequency), kI, states + i);
    }
    end = first;
  }
  coder.next_word = next_word;
}

// Far from the start of the words, no row can run out of them.
template <Half kHalf, bool kNearStart>
void decode(const RowForecast& forecast, RangeDecoder& coder, uint8_t* patterns) {
  constexpr int kBits = mantissa_bits(kHalf);
  const RowForecast row = forecast;
  const int32_t* const by_slot = frequency_tables().by_slot.data();
  auto* const states = reinterpret_cast<int32_t*>(coder.states.data());
  const uint8_t* const words = coder.words;
  ptrdiff_t words_left = coder.words_left;
  alignas(64) int32_t entries[kLanes];
  alignas(64) int32_t buckets[kLanes];
  alignas(64) int32_t fields[kLanes];
  for (size_t first = 0; first < row.width; first += kLanes) {
    const size_t lanes = std::min(kLanes, row.width - first);
    for (size_t i = lanes; i > 0;) {
      i -= kStep;
      const Context context = context_of<kHalf>(row.predictions + first + i, row.levels + first + i,
                                                level_bits(row.row_level));
      const Ints slot = hn::And(hn::Load(kI, states + i), all(kSlotCount - 1));
      hn::Store(hn::Or(context.table, slot), kI, entries + i);
      hn::Store(context.bucket, kI, buckets + i);
      hn::Store(context.field, kI, fields + i);
    }
    look_up(by_slot, entries, lanes);
    for (size_t i = lanes; i > 0;) {
      i -= kStep;
      const Ints entry = hn::Load(kI, entries + i);
      const Ints state = hn::Add(
          hn::Mul(shift_down<kSlotBits>(hn::Load(kI, states + i)), hn::And(entry, all(0xfff))),
          hn::And(hn::ShiftRight<12>(entry), all(0xfff)));
      hn::Store(refill<kNearStart>(state, words, words_left), kI, states + i);
    }
    for (size_t i = lanes; i > 0;) {
      i -= kStep;
      const Ints state = hn::Load(kI, states + i);
      const Ints symbol = hn::ShiftRight<24>(hn::Load(kI, entries + i));
      const Ints field = hn::Load(kI, fields + i);
      const Ints bucket = hn::Add(hn::Load(kI, buckets + i), symbol);
      const Ints sign = hn::BroadcastSignBit(bucket);
      const Ints magnitude =
          hn::OrAnd(hn::ShiftLeft<16>(hn::Xor(bucket, sign)), state, all(0xffff));
      // Without its low byte the magnitude converts exactly, and the exponent is its bit length.
      const Ints exponent =
          hn::ShiftRight<23>(hn::BitCast(kI, hn::ConvertTo(kF, hn::ShiftRight<8>(magnitude))));
      const Ints spare = hn::Max(hn::Sub(exponent, all(127 - 8 + kBits)),
                                 hn::Max(hn::Neg(field), hn::Zero(kI)));
      const Ints size =
          hn::Add(hn::ShiftLeft<kBits>(hn::Add(field, spare)), shift_down(magnitude, spare));
      const Ints pattern = hn::Xor(size, hn::ShiftLeft<15>(sign));
      const Mask escapes = hn::Eq(symbol, all(kEscape));
      store_words(hn::IfThenElse(escapes, state, pattern), patterns + 2 * (first + i));
      const Ints kept = hn::IfThenZeroElse(escapes, hn::Min(spare, all(16)));
      hn::Store(hn::Or(hn::Shl(shift_down<16>(state), kept),
                       hn::AndNot(hn::Shl(all(-1), kept), state)),
                kI, states + i);
    }
    for (size_t i = lanes; i > 0;) {
      i -= kStep;
      hn::Store(refill<kNearStart>(hn::Load(kI, states + i), words, words_left), kI, states + i);
    }
  }
  coder.words_left = words_left;
}

void encode_row(const RowForecast& row, const uint8_t* patterns, RangeEncoder& coder) noexcept {
  (row.half == Half::kF16 ? encode<Half::kF16> : encode<Half::kBf16>)(row, patterns, coder);
}

void decode_row(const RowForecast& row, RangeDecoder& coder, uint8_t* patterns) noexcept {
  const bool f16 = row.half == Half::kF16;
  if (coder.words_left < static_cast<ptrdiff_t>(2 * row.width)) {
    (f16 ? decode<Half::kF16, true> : decode<Half::kBf16, true>)(row, coder, patterns);
  } else {
    (f16 ? decode<Half::kF16, false> : decode<Half::kBf16, false>)(row, coder, patterns);
  }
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
