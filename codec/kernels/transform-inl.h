// This is the source of the kernels in transform.h. It is included inside a namespace, once for
// each target.

inline FeatureSplit split_features(const int16_t* __restrict features, size_t tiles,
                                   int8_t* __restrict bytes) noexcept {
  const size_t count = tiles * kTile;
  int16_t fine = 0;
  int16_t seen = 0;
  for (size_t i = 0; i < count; ++i) {
    const bool fits =
        static_cast<uint16_t>(features[i] + kLargestByteFeature) <= 2 * kLargestByteFeature;
    const auto end = static_cast<int16_t>(++seen & (fits ? 0 : -1));
    fine = end > fine ? end : fine;
  }
  FeatureSplit split{.fine_tiles = (static_cast<size_t>(fine) + kTile - 1) / kTile, .total = 0};
  for (size_t i = split.fine_tiles * kTile; i < count; ++i) {
    bytes[i] = static_cast<int8_t>(features[i]);
    split.total += features[i];
  }
  return split;
}

inline void sums_to_features(const int32_t* __restrict sums, const SumTargets& given,
                             int16_t* __restrict all_features) noexcept {
  const SumTargets targets = given;
  for (size_t r = 0; r < targets.rows; ++r, sums += kRowSums) {
    for (size_t t = 0; t < targets.tiles; ++t) {
      int16_t* const features = all_features + targets.row_offsets[r] + targets.tile_offsets[t];
#pragma GCC unroll 2
      for (size_t i = 0; i < kTile; ++i) {
        const int32_t rounded = ((sums[t * kTile + i] >> (kWeightBits - 1)) + 1) >> 1;
        const int32_t raised = rounded < -INT16_MAX ? -INT16_MAX : rounded;
        features[i] = static_cast<int16_t>(raised > INT16_MAX ? INT16_MAX : raised);
      }
    }
  }
}

inline void sums_to_values(const int32_t* __restrict sums, const SumTargets& given,
                           const float* row_scales, float* __restrict all_values) noexcept {
  const SumTargets targets = given;
  for (size_t r = 0; r < targets.rows; ++r, sums += kRowSums) {
    const float scale = row_scales[r];
    for (size_t t = 0; t < targets.tiles; ++t) {
      float* const values = all_values + targets.row_offsets[r] + targets.tile_offsets[t];
#pragma GCC unroll 2
      for (size_t i = 0; i < kTile; ++i)
        values[i] = static_cast<float>(sums[t * kTile + i]) * scale;
    }
  }
}

inline void add(float* __restrict values, const float* __restrict others, size_t count) noexcept {
  for (size_t i = 0; i < count; ++i) values[i] += others[i];
}

inline void narrow(Half half, const float* __restrict values, size_t count,
                   uint8_t* __restrict patterns) noexcept {
  const auto put = [patterns](size_t i, uint32_t bits) {
    const auto pattern = static_cast<uint16_t>(bits);
    __builtin_memcpy(patterns + 2 * i, &pattern, 2);
  };
  if (half == Half::kBf16) {
    for (size_t i = 0; i < count; ++i) {
      const auto bits = __builtin_bit_cast(uint32_t, values[i]);
      put(i, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
    return;
  }
  constexpr uint32_t kLargest = 0x477fe000;      // 65504
  constexpr uint32_t kLeastNormal = 0x38800000;  // 2^-14
  for (size_t i = 0; i < count; ++i) {
    const auto bits = __builtin_bit_cast(uint32_t, values[i]);
    const uint32_t size = (bits & 0x7fffffff) < kLargest ? bits & 0x7fffffff : kLargest;
    const uint32_t normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // The last bit of 0.5 is worth 2^-24, as a subnormal's is.
    const uint32_t subnormal =
        __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, size) + 0.5F) - 0x3f000000;
    put(i, (size < kLeastNormal ? subnormal : normal) | (bits >> 16 & 0x8000));
  }
}

inline void join_weights(const uint8_t* __restrict lows, const uint8_t* __restrict highs,
                         size_t count, int16_t scale, int16_t* __restrict weights) noexcept {
  for (size_t i = 0; i < count; ++i) {
    const auto weight = static_cast<int16_t>(static_cast<int8_t>(lows[i]) + (highs[i] << 8));
    weights[i] = static_cast<int16_t>(weight * scale);
  }
}

inline void round_weights(const int16_t* __restrict weights, size_t tiles,
                          uint8_t* __restrict bytes, int32_t* __restrict multipliers) noexcept {
  constexpr size_t kPairs = 2 * kTile;  // This many weights belong to two inputs.
  const int16_t* const end = weights + tiles * kTileWeights;
  std::array<uint16_t, kPairs> largest{};
  for (const int16_t* pairs = weights; pairs != end; pairs += kPairs) {
#pragma GCC unroll 2
    for (size_t i = 0; i < kPairs; ++i) {
      const auto size = static_cast<uint16_t>(pairs[i] < 0 ? -pairs[i] : pairs[i]);
      largest[i] = size > largest[i] ? size : largest[i];
    }
  }
  std::array<float, kTile> inverses{};
  for (size_t i = 0; i < kTile; ++i) {
    const int32_t size = largest[2 * i] > largest[2 * i + 1] ? largest[2 * i] : largest[2 * i + 1];
    multipliers[i] = size == 0 ? 1 : (size + kLargestByteWeight - 1) / kLargestByteWeight;
    inverses[i] = 1 / static_cast<float>(multipliers[i]);
  }
  for (; weights != end; weights += 2 * kPairs, bytes += 2 * kPairs) {
#pragma GCC unroll 2
    for (size_t i = 0; i < kTile; ++i) {
      // Returns the two bytes for a pair of weights. A sum has its nearest integer in its low bits.
      const auto rounded = [&](const int16_t* from) {
        int32_t pair = 0;
        __builtin_memcpy(&pair, from, sizeof pair);
        const auto byte = [&](int32_t weight) {
          const float sum = static_cast<float>(weight) * inverses[i] + (0x1.8p23F + kWeightBias);
          return __builtin_bit_cast(uint32_t, sum) & 0xff;
        };
        return byte(pair << 16 >> 16) | byte(pair >> 16) << 8;
      };
      const uint32_t four = rounded(weights + 2 * i) | rounded(weights + kPairs + 2 * i) << 16;
      __builtin_memcpy(bytes + 4 * i, &four, sizeof four);
    }
  }
}

inline TransformKernels transform_kernels() {
  return {.split_features = split_features,
          .sums_to_features = sums_to_features,
          .sums_to_values = sums_to_values,
          .add = add,
          .narrow = narrow,
          .join_weights = join_weights,
          .round_weights = round_weights};
}
