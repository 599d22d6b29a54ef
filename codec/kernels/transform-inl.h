// This is the source of the kernels in transform.h. It is included inside a namespace, once for
// each target.

inline void to_features(const float* __restrict row, size_t tiles, float scale,
                        const uint32_t* slots, int16_t* __restrict features) noexcept {
  for (size_t tile = 0; tile < tiles; ++tile, row += kTile) {
    int16_t* const to = features + slots[tile] * kTileFeatures;
#pragma GCC unroll 2
    for (size_t i = 0; i < kTile; ++i)
      to[i] = static_cast<int16_t>(__builtin_bit_cast(uint32_t, row[i] * scale + 0x1.8p23F));
  }
}

inline void sums_to_features(const int32_t* __restrict sums, size_t batches,
                             int16_t* __restrict features, size_t batch_stride) noexcept {
  for (size_t batch = 0; batch < batches; ++batch, sums += kTileFeatures) {
    for (size_t i = 0; i < kTileFeatures; ++i) {
      const int32_t rounded = ((sums[i] >> (kWeightBits - 1)) + 1) >> 1;
      const int32_t raised = rounded < -INT16_MAX ? -INT16_MAX : rounded;
      features[batch * batch_stride + i] =
          static_cast<int16_t>(raised > INT16_MAX ? INT16_MAX : raised);
    }
  }
}

inline void sums_to_values(const int32_t* __restrict sums, size_t rows, const float* scales,
                           float* __restrict all_values, const size_t* offsets) noexcept {
  for (size_t r = 0; r < rows; ++r, sums += kTile) {
    float* const values = all_values + offsets[r];
    const float scale = scales[r];
#pragma GCC unroll 2
    for (size_t i = 0; i < kTile; ++i) values[i] = static_cast<float>(sums[i]) * scale;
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

inline TransformKernels transform_kernels() {
  return {.to_features = to_features,
          .sums_to_features = sums_to_features,
          .sums_to_values = sums_to_values,
          .add = add,
          .narrow = narrow};
}
