// This is the SIMD twin of quick_scalar.cpp. It looks nothing up in a table, and predicts and
// decodes a vector of values without leaving the registers.

#include <cmath>

#include "codec/kernels/quick.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/quick_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<uint8_t, decltype(kI)> kBytes;
constexpr hn::Repartition<uint16_t, decltype(kI)> kHalves;
constexpr int32_t kExponentMask = -(1 << 23);
// Words are read backwards, which CPUs foresee less well.
constexpr ptrdiff_t kPrefetchBytes = 1024;

template <size_t kCount>
using Count = std::integral_constant<size_t, kCount>;

struct Context {
  Ints grid;  // Each type holds this in the form that needs the fewest instructions.
  Ints sum;
};

HWY_INLINE Floats predict(const QuickChannels& channels, const QuickRow& row, size_t c,
                          Floats previous, Floats reference) {
  const Floats mean = hn::LoadU(kF, channels.means + c);
  const auto term = [&](const float* gains, float weight, Floats value) HWY_ATTR {
    return hn::Mul(hn::Mul(hn::LoadU(kF, gains + c), hn::Set(kF, weight)), hn::Sub(value, mean));
  };
  return hn::Add(hn::Add(mean, term(channels.previous_gains, row.previous_weight, previous)),
                 term(channels.reference_gains, row.reference_weight, reference));
}

HWY_INLINE Ints rounded(Floats prediction, Ints rounder) {
  return hn::BitCast(kI, hn::Add(prediction, hn::BitCast(kF, rounder)));
}

HWY_INLINE Mask is_below(Ints value, int32_t limit) {
  return hn::RebindMask(kI, hn::Lt(hn::BitCast(kU, value), hn::BitCast(kU, all(limit))));
}

// The size is kEscapeSize for an escape, and the sign has all its bits alike.
struct Offset {
  Ints size;
  Ints sign;

  HWY_INLINE Mask fits() const { return hn::Ne(size, all(kEscapeSize)); }
  HWY_INLINE Ints bucket(const Context& context) const {
    return hn::Add(context.sum, hn::Xor(size, sign));
  }
};

HWY_INLINE Offset offset_of(const Context& context, Ints bucket, Mask has_bucket) {
  const Ints offset = hn::ShiftRight<16>(hn::ShiftLeft<16>(hn::Sub(bucket, context.sum)));
  const Ints sign = hn::BroadcastSignBit(offset);
  const Ints size = hn::Xor(offset, sign);
  const Mask fits = hn::And(has_bucket, hn::Lt(size, all(kEscapeSize)));
  return {.size = hn::IfThenElse(fits, size, all(kEscapeSize)),
          .sign = hn::IfThenElseZero(fits, sign)};
}

HWY_INLINE void put_offset(const Offset& offset, Ints& state, uint16_t*& next_word) {
  const Ints bits = hn::Add(hn::Max(offset.size, all(2)), all(1));
  const Ints code =
      hn::IfThenElse(hn::Eq(offset.size, hn::Zero(kI)), all(6), hn::Shl(all(1), offset.size));
  state = hn::Or(hn::Shl(make_room(state, bits, next_word), bits), hn::Sub(code, offset.sign));
}

// The lowest set bit, as a float, has its place for an exponent.
HWY_INLINE Offset take_offset(Ints& state) {
  const Ints code = hn::OrAnd(all(1 << kEscapeSize), state, all(~1));
  const Ints field =
      hn::ShiftRight<23>(hn::BitCast(kI, hn::ConvertTo(kF, hn::And(code, hn::Neg(code)))));
  const Offset offset{
      .size = hn::IfThenElseZero(hn::Ne(hn::And(state, all(6)), all(6)), hn::Sub(field, all(127))),
      .sign = hn::BroadcastSignBit(hn::ShiftLeft<31>(state))};
  state = shift_down(state, hn::Max(hn::Sub(field, all(126)), all(3)));
  return offset;
}

// The grid is held as what turns the bits of a float that counts 2^-16 buckets into a pattern's.
template <Half kHalf>
struct FloatValues {
  static constexpr Precision kPrecision = kHalf == Half::kF16 ? Precision::kF16 : Precision::kBf16;
  static constexpr int kBits = mantissa_bits(kPrecision);
  static constexpr int kGridOffset = exponent_bias(kPrecision) - (127 + 16);
  // This is the pattern's sign bit, before the pattern is shifted down.
  static constexpr auto kSignBit = static_cast<int32_t>(1U << (23 - kBits + 15));

  static HWY_INLINE Context context(const QuickChannels& channels, const QuickRow& row,
                                    size_t first, size_t lane) {
    const size_t c = first + lane;
    const Ints level = hn::Add(hn::LoadU(kI, channels.levels + c),
                               all((row.level - kGridLevels + 4 * kGridOffset) * (1 << 21)));
    const Ints grid = hn::And(level, all(kExponentMask));
    constexpr auto kRounder = static_cast<int32_t>(
        static_cast<uint32_t>(kRounderField - kGridOffset) << 23 | kRounderMantissa);
    const Floats prediction = predict(channels, row, c, load_widened<kHalf>(row.previous + 2 * c),
                                      load_widened<kHalf>(row.reference + 2 * c));
    return {.grid = grid, .sum = rounded(prediction, hn::Add(grid, all(kRounder)))};
  }

  static HWY_INLINE Offset put_tail(const Context& context, const uint8_t* row, size_t first,
                                    size_t lane, Ints& state, uint16_t*& next_word) {
    const Ints pattern = load_words(row + 2 * (first + lane));
    const Ints wanted = hn::Sub(hn::ShiftRight<kBits>(hn::And(pattern, all(0x7fff))),
                                hn::Add(hn::ShiftRight<23>(context.grid), all(127 + kBits)));
    const Mask is_exact = is_below(wanted, 24 - kBits);
    const Ints shift = hn::IfThenElseZero(is_exact, wanted);
    const Ints magnitude =
        hn::Shl(hn::OrAnd(all(1 << kBits), pattern, all((1 << kBits) - 1)), shift);
    const Ints fixed = hn::Xor(magnitude, hn::BroadcastSignBit(hn::ShiftLeft<16>(pattern)));
    const Offset offset = offset_of(context, hn::ShiftRight<16>(fixed), is_exact);
    const Mask fits = offset.fits();
    const Ints spare = hn::IfThenElseZero(fits, shift);
    const Ints tail = hn::IfThenElse(fits, hn::And(fixed, all(0xffff)), pattern);
    state = spill(state, hn::Gt(hn::Shl(all(1), spare), shift_down<16>(state)), next_word);
    state = hn::Or(hn::ShiftLeft<16>(shift_down(state, spare)),
                   hn::BitwiseIfThenElse(hn::Shl(all(-1), spare), tail, state));
    return offset;
  }

  static HWY_INLINE void take_tail(const Context& context, const Offset& offset, Ints& state,
                                   uint8_t* row, size_t first, size_t lane) {
    const Ints bucket = hn::ShiftLeft<16>(offset.bucket(context));
    const Ints sign = hn::BroadcastSignBit(bucket);
    const Ints size =
        hn::BitCast(kI, hn::ConvertTo(kF, hn::Xor(hn::OrAnd(bucket, state, all(0xffff)), sign)));
    const Mask fits = offset.fits();
    const auto unneeded = hn::SaturatedSub(hn::BitCast(kHalves, hn::ShiftRight<23>(size)),
                                           hn::BitCast(kHalves, all(127 + kBits)));
    const Ints spare = hn::IfThenElseZero(fits, hn::Min(hn::BitCast(kI, unneeded), all(16)));
    const Ints pattern = hn::ShiftRight<23 - kBits>(
        hn::Xor(hn::Add(size, context.grid), hn::And(sign, all(kSignBit))));
    store_words(hn::IfThenElse(fits, pattern, state), row + 2 * (first + lane));
    state = join_bits(shift_down<16>(state), state, spare);
  }
};

// The grid is held as its number of bits.
struct CodeValues {
  static HWY_INLINE size_t place_of(size_t first, size_t lane) {
    return first + lane + 2 * (first / kGroupValues + lane / kGroupValues + 1);
  }
  static HWY_INLINE Ints load_codes(const uint8_t* codes) {
    return hn::PromoteTo(kI,
                         hn::BitCast(hn::Rebind<int8_t, decltype(kI)>(), hn::LoadU(kBytes, codes)));
  }

  static HWY_INLINE Context context(const QuickChannels& channels, const QuickRow& row,
                                    size_t first, size_t lane) {
    const size_t group = first / kGroupValues + lane / kGroupValues;
    const auto value = [&](const uint8_t* of, const float* scales) HWY_ATTR {
      return hn::Mul(hn::ConvertTo(kF, load_codes(of + place_of(first, lane))),
                     hn::Set(kF, scales[group]));
    };
    const Floats prediction =
        predict(channels, row, first + lane, value(row.previous, row.previous_scales),
                value(row.reference, row.reference_scales));
    const float scale = row.scales[group];
    const Ints level = hn::Add(hn::LoadU(kI, channels.levels + first + lane),
                               all((row.level - kGridLevels + 4 * 127) * (1 << 21) -
                                   std::bit_cast<int32_t>(std::fabs(scale))));
    const Ints grid = hn::Clamp(hn::ShiftRight<23>(level), hn::Zero(kI), all(kWidestCodeGrid));
    return {.grid = grid,
            .sum = rounded(
                hn::Mul(prediction, hn::Set(kF, scale == 0 ? 0 : 1 / scale)),
                hn::Add(hn::ShiftLeft<23>(grid), all(kRounderField << 23 | kRounderMantissa)))};
  }

  static HWY_INLINE Offset put_tail(const Context& context, const uint8_t* row, size_t first,
                                    size_t lane, Ints& state, uint16_t*& next_word) {
    const Ints code = load_codes(row + place_of(first, lane));
    const Offset offset = offset_of(context, hn::Shr(code, context.grid), hn::FirstN(kI, kStep));
    const Ints bits = hn::IfThenElse(offset.fits(), context.grid, all(8));
    state = join_bits(make_room(state, bits, next_word), code, bits);
    return offset;
  }

  static HWY_INLINE void take_tail(const Context& context, const Offset& offset, Ints& state,
                                   uint8_t* row, size_t first, size_t lane) {
    const Ints bits = hn::IfThenElse(offset.fits(), context.grid, all(8));
    const Ints code = join_bits(offset.bucket(context), state, bits);
    hn::StoreU(hn::TruncateTo(kBytes, hn::BitCast(kU, code)), kBytes, row + place_of(first, lane));
    state = shift_down(state, bits);
  }
};

// The states stay in registers for a row, where there are enough.
struct Lanes {
  Ints offsets[kLanes / kStep];
  Ints tails[kLanes / kStep];
  hn::Vec<decltype(kU)> largest_sum;

  HWY_INLINE void load(const QuickStates& from) {
    largest_sum = hn::Zero(kU);
    for_each_vector_up(Count<kLanes>(), [&](size_t i) HWY_ATTR {
      offsets[i / kStep] = hn::BitCast(kI, hn::Load(kU, &from.offsets[i]));
      tails[i / kStep] = hn::BitCast(kI, hn::Load(kU, &from.tails[i]));
    });
  }
  HWY_INLINE void note(const Context& context) {
    largest_sum = hn::Max(largest_sum, hn::BitCast(kU, context.sum));
  }
  // Returns whether all predictions were valid.
  HWY_INLINE bool store(QuickStates& to) const {
    for_each_vector_up(Count<kLanes>(), [&](size_t i) HWY_ATTR {
      hn::Store(hn::BitCast(kU, offsets[i / kStep]), kU, &to.offsets[i]);
      hn::Store(hn::BitCast(kU, tails[i / kStep]), kU, &to.tails[i]);
    });
    return hn::AllTrue(kU, hn::Lt(largest_sum, hn::Set(kU, kInvalidSum)));
  }
};

// The arguments are copied, since a store of bytes might otherwise change them.
template <class Values>
HWY_FLATTEN bool encode(const QuickChannels& given_channels, const QuickRow& given_row,
                        const uint8_t* values, QuickEncoder& coder) noexcept {
  const QuickChannels channels = given_channels;
  const QuickRow row = given_row;
  uint16_t* next_word = coder.next_word;
  size_t fitted = 0;
  Lanes lanes{};
  lanes.load(coder.states);
  const auto encode_group = [&](size_t first, auto count) HWY_ATTR {
    Offset offsets[kLanes / kStep]{};
    for_each_vector_up(count, [&](size_t i) HWY_ATTR {
      const Context context = Values::context(channels, row, first, i);
      lanes.note(context);
      offsets[i / kStep] =
          Values::put_tail(context, values, first, i, lanes.tails[i / kStep], next_word);
      fitted += hn::CountTrue(kI, offsets[i / kStep].fits());
    });
    for_each_vector_up(count, [&](size_t i) HWY_ATTR {
      put_offset(offsets[i / kStep], lanes.offsets[i / kStep], next_word);
    });
  };
  size_t first = channels.width / kLanes * kLanes;
  if (first != channels.width) encode_group(first, Count<kQuickMultiple>());
  while (first != 0) encode_group(first -= kLanes, Count<kLanes>());
  coder.next_word = next_word;
  coder.escapes += channels.width - fitted;
  return lanes.store(coder.states);
}

// Far from the start of the words no row can run out of them, and kNearStart is false.
template <class Values, bool kNearStart>
HWY_FLATTEN bool decode_row(const QuickChannels& given_channels, const QuickRow& given_row,
                            QuickDecoder& coder, uint8_t* values) {
  const QuickChannels channels = given_channels;
  const QuickRow row = given_row;
  const uint8_t* const words = coder.words;
  ptrdiff_t words_left = coder.words_left;
  Lanes lanes{};
  lanes.load(coder.states);
  const auto decode_group = [&](size_t first, auto count) HWY_ATTR {
    if constexpr (!kNearStart) {
      __builtin_prefetch(words + 2 * words_left - kPrefetchBytes);
      __builtin_prefetch(words + 2 * words_left - kPrefetchBytes + 64);
    }
    // Each step runs over all the lanes before the next, so that their latencies overlap.
    Offset offsets[kLanes / kStep]{};
    Context contexts[kLanes / kStep]{};
    const auto each = [&](const auto& step) HWY_ATTR {
      for_each_vector_down(count, [&](size_t i) HWY_ATTR { step(i / kStep); });
    };
    each([&](size_t v) HWY_ATTR { offsets[v] = take_offset(lanes.offsets[v]); });
    each([&](size_t v) HWY_ATTR {
      contexts[v] = Values::context(channels, row, first, v * kStep);
      lanes.note(contexts[v]);
    });
    each([&](size_t v) HWY_ATTR {
      lanes.offsets[v] = refill<kNearStart>(lanes.offsets[v], words, words_left);
    });
    each([&](size_t v) HWY_ATTR {
      Values::take_tail(contexts[v], offsets[v], lanes.tails[v], values, first, v * kStep);
    });
    each([&](size_t v)
             HWY_ATTR { lanes.tails[v] = refill<kNearStart>(lanes.tails[v], words, words_left); });
  };
  size_t first = 0;
  for (; first + kLanes <= channels.width; first += kLanes) decode_group(first, Count<kLanes>());
  if (first != channels.width) decode_group(first, Count<kQuickMultiple>());
  coder.words_left = words_left;
  return lanes.store(coder.states);
}

template <class Values>
bool decode(const QuickChannels& channels, const QuickRow& row, QuickDecoder& coder,
            uint8_t* values) noexcept {
  return coder.words_left >= 2 * static_cast<ptrdiff_t>(channels.width) + kPrefetchBytes / 2
             ? decode_row<Values, false>(channels, row, coder, values)
             : decode_row<Values, true>(channels, row, coder, values);
}

template <class Values>
constexpr QuickRowKernels kRowKernels{.encode = encode<Values>, .decode = decode<Values>};

QuickKernels quick_kernels() {
  return {.f16 = kRowKernels<FloatValues<Half::kF16>>,
          .bf16 = kRowKernels<FloatValues<Half::kBf16>>,
          .q8_0 = kRowKernels<CodeValues>};
}

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(quick_kernels);
QuickKernels simd_quick_kernels() { return HWY_DYNAMIC_DISPATCH(quick_kernels)(); }
}  // namespace kvtrie
#endif
