#include <algorithm>

#include "codec/bytes.h"
#include "codec/kernels/matrix.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/matrix_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<int32_t, kTile> kSums;
constexpr hn::Repartition<int16_t, decltype(kSums)> kPairs;
constexpr hn::RebindToFloat<decltype(kSums)> kFloats;
constexpr size_t kStep = hn::MaxLanes(kSums);
// A gang's sums for this many vectors of outputs leave registers for the weights.
constexpr size_t kMostVectors = kStep == kTile || HWY_ARCH_ARM_A64 ? 4 : 2;

using Sums = hn::Vec<decltype(kSums)>;

// Each lane of `weights` and `features` has two words or four bytes. VNNI adds their products in
// one instruction. Highway would use it only in a target of its own, for which every other kernel
// would have to be compiled again.
template <class Weight, bool kVnni>
HWY_INLINE Sums add_products(Sums sums, Sums weights, Sums features) {
  // The unsigned bytes must come first.
  if constexpr (std::is_same_v<Weight, int8_t>)
    return add_products<uint8_t, kVnni>(sums, features, weights);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (kVnni && sizeof(Weight) == 1)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(features.raw));
  if constexpr (kVnni && sizeof(Weight) == 2)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(features.raw));
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  if constexpr (kVnni && sizeof(Weight) == 1)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(weights.raw), "x"(features.raw));
  if constexpr (kVnni && sizeof(Weight) == 2)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums.raw) : "x"(weights.raw), "x"(features.raw));
#endif
  if constexpr (kVnni) {
    return sums;
  } else if constexpr (sizeof(Weight) == 1) {
    const auto pairs = hn::SatWidenMulPairwiseAdd(
        kPairs, hn::BitCast(hn::Repartition<uint8_t, decltype(kSums)>(), weights),
        hn::BitCast(hn::Repartition<int8_t, decltype(kSums)>(), features));
    sums = hn::Add(sums, hn::WidenMulPairwiseAdd(kSums, pairs, hn::Set(kPairs, 1)));
  } else {
    sums = hn::Add(sums, hn::WidenMulPairwiseAdd(kSums, hn::BitCast(kPairs, weights),
                                                 hn::BitCast(kPairs, features)));
  }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm("" : "+v"(sums.raw));  // else the compiler would reorder the sums, and run out of registers
#endif
  return sums;
}

// A Part is the sums that stay in registers together: some rows, for some vectors of outputs.
template <size_t kRows, size_t kVectors>
struct Part {
  size_t first_row;
  size_t first_output;
  Sums totals[kRows * kVectors];

  // Calls visit(total, its row, its first output) for each.
  template <class Visit>
  HWY_INLINE void for_each(const Visit& visit) {
    HWY_UNROLL(24)
    for (size_t i = 0; i < kRows * kVectors; ++i)
      visit(totals[i], first_row + i / kVectors, first_output + i % kVectors * kStep);
  }

  template <bool kVnni, class Feature, class Weight>
  HWY_INLINE void add(const Product<Feature, Weight>& product) {
    // Offsets are in bytes of a row. A lane has four, and so have its weights for each output.
    constexpr size_t kTileBytes = kTile * sizeof(Feature);
    const size_t skipped = product.first_tile * kTileBytes;
    const auto row = [&](size_t r) {
      return reinterpret_cast<const uint8_t*>(product.rows[first_row + r]) + skipped;
    };
    const uint8_t* rows[kRows];
    const int32_t* weights[kVectors];
    for (size_t r = 0; r < kRows; ++r) rows[r] = row(r);
    for (size_t v = 0, output = first_output; v < kVectors; ++v, output += kStep)
      weights[v] =
          reinterpret_cast<const int32_t*>(product.weights[output / kTile]) + output % kTile;
    const auto* const upcoming = reinterpret_cast<const uint8_t*>(
        product.upcoming != nullptr ? product.upcoming : product.weights[0]);
    for (size_t at = 0, end = product.tiles * kTileBytes; at < end;) {
      if (first_output == 0) {
        __builtin_prefetch(upcoming + at * (64 / kTileBytes), 0, 2);
        for (size_t r = 0; r < kRows && at % 64 == 0; ++r)
          __builtin_prefetch(row(kGangRows + r) + at, 0, 2);
      }
      HWY_UNROLL(1)
      for (const size_t next = at + kTileBytes; at < next; at += 4) {
        Sums loaded[kVectors];
        HWY_UNROLL(4)
        for (size_t v = 0; v < kVectors; ++v) loaded[v] = hn::LoadU(kSums, weights[v] + at * 4);
        HWY_UNROLL(24)
        for (size_t i = 0; i < kRows * kVectors; ++i) {
          totals[i] =
              add_products<Weight, kVnni>(totals[i], loaded[i % kVectors],
                                          hn::Set(kSums, load<int32_t>(rows[i / kVectors] + at)));
        }
      }
    }
  }
};

// Calls visit(part) for parts of `kRows` rows that together cover a product.
template <size_t kRows, class Visit>
HWY_INLINE void for_each_part(size_t outputs, const Visit& visit) {
  size_t first = 0;
  const auto take = [&](auto vectors) HWY_ATTR {
    for (; first + vectors * kStep <= outputs * kTile; first += vectors * kStep) {
      for (size_t row = 0; row < kGangRows; row += kRows)
        visit(Part<kRows, vectors>{.first_row = row, .first_output = first, .totals = {}});
    }
  };
  take(std::integral_constant<size_t, kMostVectors>());
  if constexpr (kMostVectors * kStep > kTile) {
    take(std::integral_constant<size_t, 2>());
    take(std::integral_constant<size_t, 1>());
  }
}

template <bool kVnni, class Feature, class Weight>
HWY_FLATTEN void add_product(const Product<Feature, Weight>& product, int32_t* sums) noexcept {
  for_each_part<kGangRows>(product.outputs, [&](auto part) HWY_ATTR {
    part.for_each([&](Sums& total, size_t row, size_t output)
                      HWY_ATTR { total = hn::LoadU(kSums, sums + row * kRowSums + output); });
    part.template add<kVnni>(product);
    part.for_each([&](Sums& total, size_t row, size_t output)
                      HWY_ATTR { hn::StoreU(total, kSums, sums + row * kRowSums + output); });
  });
}

template <bool kVnni>
HWY_FLATTEN void multiply_bytes(const ByteProduct& product, const int32_t* row_totals,
                                const int32_t* multipliers, int32_t* sums) noexcept {
  // Without VNNI a product takes more registers, which half a gang leaves.
  for_each_part<kVnni ? kGangRows : kGangRows / 2>(product.outputs, [&](auto part) HWY_ATTR {
    part.for_each([&](Sums& total, size_t row, size_t /*output*/)
                      HWY_ATTR { total = hn::Set(kSums, -kWeightBias * row_totals[row]); });
    part.template add<kVnni>(product);
    part.for_each([&](Sums& total, size_t row, size_t output) HWY_ATTR {
      hn::StoreU(hn::Mul(total, hn::LoadU(kSums, multipliers + output)), kSums,
                 sums + row * kRowSums + output);
    });
  });
}

size_t narrow_features(const int16_t* features, size_t rows, uint8_t bias, uint8_t* bytes,
                       size_t stride, Excess* excesses) noexcept {
  constexpr hn::CappedTag<int16_t, kTile> kWords;
  constexpr hn::Rebind<uint8_t, decltype(kWords)> kBytes;
  size_t count = 0;
  for (size_t row = 0; row < rows; ++row, bytes += stride, features += kTile) {
    for (size_t first = 0; first < kTile; first += hn::Lanes(kWords)) {
      const auto words = hn::LoadU(kWords, features + first);
      const auto kept = hn::DemoteTo(hn::RebindToSigned<decltype(kBytes)>(), words);
      hn::StoreU(hn::Add(hn::BitCast(kBytes, kept), hn::Set(kBytes, bias)), kBytes, bytes + first);
      for (uint64_t large = hn::BitsFromMask(kWords, hn::Ne(hn::PromoteTo(kWords, kept), words));
           large != 0; large &= large - 1) {
        const size_t input = first + hwy::Num0BitsBelowLS1Bit_Nonzero64(large);
        excesses[count++] = {static_cast<uint16_t>(row), static_cast<uint16_t>(input),
                             features[input] - (features[input] < 0 ? INT8_MIN : INT8_MAX)};
      }
    }
  }
  return count;
}

void add_excesses(const Excess* excesses, size_t count, const int8_t* weights,
                  int32_t* sums) noexcept {
  for (const Excess* excess = excesses; excess != excesses + count; ++excess) {
    const auto [row, input, value] = *excess;
    const auto* const fours =
        reinterpret_cast<const int32_t*>(weights + weight_index<4>(input / 4U * 4, 0));
    for (size_t first = 0; first < kTile; first += kStep) {
      const Sums weight = hn::ShiftRight<24>(
          hn::ShiftLeftSame(hn::LoadU(kSums, fours + first), 24 - 8 * (input % 4)));
      int32_t* const to = sums + row * kRowSums + first;
      hn::StoreU(hn::Add(hn::LoadU(kSums, to), hn::Mul(weight, hn::Set(kSums, value))), kSums, to);
    }
  }
}

// The zeros below the diagonal change no sum, so whole vectors of outputs go together, and each
// vector is done once the inputs have passed it.
template <size_t kVectors>
HWY_INLINE void multiply_outputs(const HeadProduct& product, size_t row, size_t first) {
  const float* const rows = product.rows + row * product.stride;
  hn::Vec<decltype(kFloats)> sums[kGangRows * kVectors];
  HWY_UNROLL(24)
  for (size_t i = 0; i < kGangRows * kVectors; ++i) sums[i] = hn::Zero(kFloats);
  size_t input = 0;
  HWY_UNROLL(4)
  for (size_t done = 0; done < kVectors; ++done) {
    HWY_UNROLL(1)
    for (; input < first + (done + 1) * kStep; ++input) {
      const float* const weights = product.matrix + input * product.head + first;
      HWY_UNROLL(24)
      for (size_t i = 0; i < kGangRows * kVectors; ++i) {
        if (i % kVectors < done) continue;
        sums[i] =
            hn::Add(sums[i], hn::Mul(hn::Set(kFloats, rows[i / kVectors * product.stride + input]),
                                     hn::LoadU(kFloats, weights + i % kVectors * kStep)));
      }
    }
    HWY_UNROLL(6)
    for (size_t r = 0; r < kGangRows; ++r) {
      hn::StoreU(sums[r * kVectors + done], kFloats,
                 product.products + (row + r) * product.product_stride + first + done * kStep);
    }
  }
}

void multiply_head(const HeadProduct& head_product) noexcept {
  const HeadProduct product = head_product;
  for (size_t row = 0; row < product.count; row += kGangRows) {
    size_t first = 0;
    for (; first + kMostVectors * kStep <= product.head; first += kMostVectors * kStep)
      multiply_outputs<kMostVectors>(product, row, first);
    for (; first < product.head; first += kStep) multiply_outputs<1>(product, row, first);
  }
}

[[maybe_unused]] void use_vnni(MatrixKernels& kernels) {
  kernels.add_words = add_product<true, int16_t, int16_t>;
  kernels.multiply_bytes = multiply_bytes<true>;
  kernels.add_full_bytes = add_product<true, uint8_t, int8_t>;
  kernels.prefers_bytes = true;
}

MatrixKernels matrix_kernels() {
  // Without a dot product, full bytes would saturate, so their product stays the scalar one.
  MatrixKernels kernels = scalar_matrix_kernels();
  kernels.add_words = add_product<false, int16_t, int16_t>;
  kernels.multiply_bytes = multiply_bytes<false>;
  kernels.multiply_head = multiply_head;
  kernels.narrow_features = narrow_features;
  kernels.add_excesses = add_excesses;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) use_vnni(kernels);
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  // A CPU with AVX-512 runs this target only when it is told to, which is to stand in for one that
  // has no VNNI.
  if (__builtin_cpu_supports("avxvnni") && !__builtin_cpu_supports("avx512f")) use_vnni(kernels);
#elif HWY_ARCH_ARM_A64
  use_neon_products(kernels);
#endif
  return kernels;
}

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
HWY_EXPORT(matrix_kernels);
MatrixKernels simd_matrix_kernels() { return HWY_DYNAMIC_DISPATCH(matrix_kernels)(); }
}  // namespace kvtrie
#endif
