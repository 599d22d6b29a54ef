// A FloatTile is 16 floats in as many vectors as the target needs, so that a kernel which is
// written with it gives the same bytes at any width. float_tile.h has its scalar twin. Highway
// includes this once for each target.

#if defined(KVTRIE_CODEC_KERNELS_FLOAT_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVTRIE_CODEC_KERNELS_FLOAT_TILE_INL_H
#undef KVTRIE_CODEC_KERNELS_FLOAT_TILE_INL_H
#else
#define KVTRIE_CODEC_KERNELS_FLOAT_TILE_INL_H
#endif

#include "codec/kernels/lanes-inl.h"
#include "codec/kernels/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {

struct FloatTile {
  Floats parts[kTile / kStep];

  // Returns the tile whose vector from lane i on is part(i).
  template <class Part>
  static HWY_INLINE FloatTile of_parts(const Part& part) {
    FloatTile tile{};
    HWY_UNROLL(4)
    for (size_t i = 0; i < kTile; i += kStep) tile.parts[i / kStep] = part(i);
    return tile;
  }
  HWY_INLINE Floats at(size_t lane) const { return parts[lane / kStep]; }

  static HWY_INLINE FloatTile all(float value) {
    return of_parts([&](size_t) HWY_ATTR { return hn::Set(kF, value); });
  }
  static HWY_INLINE FloatTile load(const float* values) {
    return of_parts([&](size_t i) HWY_ATTR { return hn::LoadU(kF, values + i); });
  }
  static HWY_INLINE FloatTile load(const int16_t* numbers) {
    return of_parts([&](size_t i) HWY_ATTR {
      return hn::ConvertTo(
          kF, hn::PromoteTo(kI, hn::LoadU(hn::RebindToSigned<decltype(kWords)>(), numbers + i)));
    });
  }
  HWY_INLINE void store(float* values) const {
    for (size_t i = 0; i < kTile; i += kStep) hn::StoreU(at(i), kF, values + i);
  }
  HWY_INLINE void store_low_bits(int16_t* numbers) const {
    for (size_t i = 0; i < kTile; i += kStep)
      store_words(hn::BitCast(kI, at(i)), reinterpret_cast<uint8_t*>(numbers + i));
  }

  HWY_INLINE FloatTile operator+(const FloatTile& other) const {
    return of_parts([&](size_t i) HWY_ATTR { return hn::Add(at(i), other.at(i)); });
  }
  HWY_INLINE FloatTile operator-(const FloatTile& other) const {
    return of_parts([&](size_t i) HWY_ATTR { return hn::Sub(at(i), other.at(i)); });
  }
  HWY_INLINE FloatTile operator*(const FloatTile& other) const {
    return of_parts([&](size_t i) HWY_ATTR { return hn::Mul(at(i), other.at(i)); });
  }
  HWY_INLINE FloatTile bounded(float limit) const {
    return of_parts([&](size_t i) HWY_ATTR {
      return hn::Clamp(at(i), hn::Set(kF, -limit), hn::Set(kF, limit));
    });
  }
  HWY_INLINE FloatTile where_larger(const FloatTile& tested, float least) const {
    return of_parts([&](size_t i) HWY_ATTR {
      return hn::IfThenElseZero(hn::Gt(hn::Abs(tested.at(i)), hn::Set(kF, least)), at(i));
    });
  }
  HWY_INLINE float total() const {
    constexpr hn::FixedTag<float, 4> kFour;
    alignas(64) float values[kTile];
    store(values);
    const auto four = [&](size_t i) HWY_ATTR { return hn::Load(kFour, values + i); };
    hn::Store(hn::Add(hn::Add(four(0), four(8)), hn::Add(four(4), four(12))), kFour, values);
    return (values[0] + values[2]) + (values[1] + values[3]);
  }
};

}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
