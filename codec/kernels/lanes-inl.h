// These are the vectors of the entropy coders' kernels, and the steps that move 16-bit words into
// and out of the lanes' states. Highway includes it once for each target.

#if defined(KVTRIE_CODEC_KERNELS_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVTRIE_CODEC_KERNELS_LANES_INL_H
#undef KVTRIE_CODEC_KERNELS_LANES_INL_H
#else
#define KVTRIE_CODEC_KERNELS_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>

#include "codec/half.h"

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<int32_t, 16> kI;
constexpr hn::RebindToUnsigned<decltype(kI)> kU;
constexpr hn::RebindToFloat<decltype(kI)> kF;
constexpr hn::Rebind<uint16_t, decltype(kI)> kWords;
constexpr hn::Repartition<uint8_t, decltype(kWords)> kWordBytes;
constexpr size_t kStep = hn::MaxLanes(kI);
// On NEON, a struct of these must be initialised with braces: its implicit constructor would be
// compiled for no target.
using Ints = hn::Vec<decltype(kI)>;
using Floats = hn::Vec<decltype(kF)>;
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
  hn::StoreU(hn::BitCast(kWordBytes, hn::TruncateTo(kWords, hn::BitCast(kU, v))), kWordBytes,
             bytes);
}

template <Half kHalf>
HWY_INLINE Floats load_widened(const uint8_t* patterns) {
  const auto words = hn::BitCast(kWords, hn::LoadU(kWordBytes, patterns));
  const auto bits = hn::PromoteTo(kI, words);
  if constexpr (kHalf == Half::kBf16) {
    return hn::BitCast(kF, hn::ShiftLeft<16>(bits));
  } else if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) {
    return hn::PromoteTo(kF, hn::BitCast(hn::Rebind<hwy::float16_t, decltype(kF)>(), words));
  } else {
    // Highway's emulated conversion turns infinities and NaNs into numbers.
    const auto size = hn::ShiftLeft<13>(hn::And(bits, hn::Set(kI, 0x7fff)));
    const auto finite = hn::BitCast(kI, hn::Mul(hn::BitCast(kF, size), hn::Set(kF, 0x1p112F)));
    const auto top =
        hn::IfThenElseZero(hn::Ge(size, hn::Set(kI, 0x7c00 << 13)), hn::Set(kI, 0xff << 23));
    return hn::BitCast(kF, hn::Or3(finite, top, hn::ShiftLeft<31>(hn::ShiftRight<15>(bits))));
  }
}

#if HWY_TARGET == HWY_AVX2
// AVX2 has no expanding load. For each set of lanes, this has the byte shuffle that deals them
// words.
alignas(32) inline constexpr auto kDealWords = [] {
  std::array<uint32_t, size_t{256} * 8> shuffles{};
  for (uint32_t lanes = 0; lanes < 256; ++lanes) {
    for (uint32_t lane = 0, word = 0; lane < 8; ++lane) {
      shuffles[lanes * 8 + lane] =
          (lanes >> lane & 1) != 0 ? 0x80800100 + 0x0202 * word++ : 0x80808080;
    }
  }
  return shuffles;
}();

// This has the reverse: the shuffle that packs those lanes' words together.
alignas(16) inline constexpr auto kCollectWords = [] {
  std::array<uint8_t, size_t{256} * 16> shuffles{};
  for (uint32_t lanes = 0; lanes < 256; ++lanes) {
    for (uint32_t byte = 0, next = 0; byte < 16; ++byte) {
      if ((lanes >> (byte / 2) & 1) != 0)
        shuffles[lanes * 16 + next++] = static_cast<uint8_t>(byte);
    }
  }
  return shuffles;
}();
#endif

#if HWY_ARCH_ARM_A64 && (HWY_TARGET & HWY_ALL_NEON)
// For each set of lanes, this has the lookup in the states and the words that refills those lanes.
alignas(16) inline constexpr auto kRefills = [] {
  std::array<uint32_t, size_t{16} * 4> lookups{};
  for (uint32_t lanes = 0; lanes < 16; ++lanes) {
    for (uint32_t lane = 0, word = 0; lane < 4; ++lane) {
      const uint32_t own = 0x03020100 + 0x04040404 * lane;
      lookups[lanes * 4 + lane] =
          (lanes >> lane & 1) != 0 ? own << 16 | (0x1110 + 0x0202 * word++) : own;
    }
  }
  return lookups;
}();

// NEON has neither a mask's bits nor their count, so one sum across the lanes gives both.
template <bool kNearStart>
HWY_INLINE Ints refill(Ints state, const uint8_t* words, ptrdiff_t& words_left) {
  const uint32x4_t low = vcltq_u32(vreinterpretq_u32_s32(state.raw), vdupq_n_u32(1U << 16));
  const uint32_t sum = vaddvq_u32(vandq_u32(low, uint32x4_t{0x110, 0x120, 0x140, 0x180}));
  words_left -= sum >> 8;
  const uint8_t* const next =
      words + 2 * (kNearStart ? std::max<ptrdiff_t>(words_left, 0) : words_left);
  const uint8x16x2_t both{{vreinterpretq_u8_s32(state.raw), vld1q_u8(next)}};
  return Ints(vreinterpretq_s32_u8(vqtbl2q_u8(
      both, vld1q_u8(reinterpret_cast<const uint8_t*>(kRefills.data()) + (sum & 0xf0)))));
}
#else
template <bool kNearStart>
HWY_INLINE Ints refill(Ints state, const uint8_t* words, ptrdiff_t& words_left) {
  const Mask low = hn::Eq(hn::And(state, all(-(1 << 16))), hn::Zero(kI));
  uint64_t lanes = hn::BitsFromMask(kI, low);
#if HWY_ARCH_X86
  asm("" : "+r"(lanes));  // A count in 16 bits would wait for the register's earlier value.
#endif
  words_left -= std::popcount(lanes);
  const uint8_t* const next =
      words + 2 * (kNearStart ? std::max<ptrdiff_t>(words_left, 0) : words_left);
#if HWY_TARGET == HWY_AVX2
  const Ints dealt =
      hn::TableLookupBytesOr0(hn::LoadDup128(hn::Repartition<uint8_t, decltype(kI)>(), next),
                              hn::BitCast(kI, hn::Load(kU, &kDealWords[lanes * 8])));
  return hn::Or(hn::Shl(state, hn::IfThenElseZero(low, all(16))), dealt);
#else
  const Ints dealt = hn::Expand(load_words(next), low);
  return hn::IfThenElse(low, hn::Or(hn::ShiftLeft<16>(state), dealt), state);
#endif
}
#endif

// Moves the low word of each state that does not `fit` to the output.
HWY_INLINE Ints spill(Ints state, Mask fits, uint16_t*& next_word) {
  auto* const bytes = reinterpret_cast<uint8_t*>(next_word);
  const uint64_t lanes = hn::BitsFromMask(kI, fits) ^ ((1U << kStep) - 1);
#if HWY_TARGET == HWY_AVX2
  const auto words = hn::BitCast(kWordBytes, hn::TruncateTo(kWords, hn::BitCast(kU, state)));
  hn::StoreU(hn::TableLookupBytes(words, hn::Load(kWordBytes, &kCollectWords[lanes * 16])),
             kWordBytes, bytes);
#else
  store_words(hn::Compress(state, hn::Not(fits)), bytes);
#endif
  next_word += std::popcount(lanes);
  return shift_down(state, hn::IfThenZeroElse(fits, all(16)));
}

// Spills the states that cannot take `bits` more.
HWY_INLINE Ints make_room(Ints state, Ints bits, uint16_t*& next_word) {
  return spill(state, hn::Gt(shift_down(all(1 << 16), bits), shift_down<16>(state)), next_word);
}

// Returns `low` in the lowest `bits` bits, and `high` shifted above them.
HWY_INLINE Ints join_bits(Ints high, Ints low, Ints bits) {
  return hn::Or(hn::Shl(high, bits), hn::AndNot(hn::Shl(all(-1), bits), low));
}

// Divides a state below frequency * 2^(32 - kBits) by the frequency. With 10 bits or more, the
// float quotient is off by at most 1.
template <int kBits>
HWY_INLINE Ints push_symbol(Ints state, Ints start, Ints frequency) {
  const auto half_state = hn::ConvertTo(kF, shift_down<1>(state));
  const auto ratio = hn::Div(hn::Add(half_state, half_state), hn::ConvertTo(kF, frequency));
  Ints quotient = hn::ConvertInRangeTo(kI, ratio);
  const Ints remainder = hn::Sub(state, hn::Mul(quotient, frequency));
  quotient = hn::Add(quotient, hn::BroadcastSignBit(remainder));
  quotient = hn::Sub(quotient, hn::VecFromMask(kI, hn::Ge(remainder, frequency)));
  return hn::Add(hn::Add(state, start), hn::Mul(quotient, hn::Sub(all(1 << kBits), frequency)));
}

// Loading lane by lane beats x86's gather instruction, on Zen 5 by a third of a decoder's time.
HWY_INLINE Ints look_up(const int32_t* table, const int32_t* indices) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // The indices are loaded in pairs. They must be volatile, or they would be extracted from a
  // register.
  using Pair [[gnu::may_alias]] = uint64_t;
  const auto* const pairs = reinterpret_cast<const volatile Pair*>(indices);
  const auto eight = [&](size_t first) HWY_ATTR {
    constexpr hn::FixedTag<int32_t, 8> kEight;
    constexpr hn::FixedTag<uint64_t, 4> kTwos;
    const auto two = [&](size_t i) HWY_ATTR {
      const uint64_t pair = pairs[(first + i) / 2];
      return hn::BitCast(kTwos, hn::OddEven(hn::Set(kEight, table[pair >> 32]),
                                            hn::Set(kEight, table[static_cast<uint32_t>(pair)])));
    };
    return hn::BitCast(kEight, hn::ConcatUpperLower(kTwos, hn::OddEven(two(6), two(4)),
                                                    hn::OddEven(two(2), two(0))));
  };
#if HWY_TARGET == HWY_AVX2
  return eight(0);
#else
  return hn::Combine(kI, eight(8), eight(0));
#endif
#else
  return hn::GatherIndex(kI, table, hn::Load(kI, indices));
#endif
}

// Calls step(first lane) for each vector of the lanes, lowest first.
template <class Lanes, class Step>
HWY_INLINE void for_each_vector_up(Lanes lanes, const Step& step) {
  HWY_UNROLL(8)
  for (size_t i = 0, end = lanes; i < end; i += kStep) step(i);
}

// Calls step(first lane) for each vector of the lanes, highest first.
template <class Lanes, class Step>
HWY_INLINE void for_each_vector_down(Lanes lanes, const Step& step) {
  HWY_UNROLL(8)
  for (size_t i = lanes; i > 0; i -= kStep) step(i - kStep);
}

}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
