// This is the source of the kernels in loops.h. It is included inside a namespace, once for each
// target.

using PartialSums = std::array<float, kChannelMultiple>;

inline float total(PartialSums sums) {
  for (size_t i = 0; i < 8; ++i) sums[i] += sums[i + 8];
  for (size_t i = 0; i < 4; ++i) sums[i] += sums[i + 4];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

inline void sum_channels(const float* __restrict rows, size_t count, size_t width,
                         float* __restrict sums) noexcept {
  for (size_t r = 0; r < count; ++r) {
    for (size_t c = 0; c < width; ++c) sums[c] += rows[r * width + c];
  }
}

inline void centre(float* __restrict rows, size_t count, size_t width,
                   const float* __restrict means, float* __restrict deviation_sums) noexcept {
  for (size_t r = 0; r < count; ++r) {
    for (size_t c = 0; c < width; ++c) {
      rows[r * width + c] -= means[c];
      deviation_sums[c] += std::fabs(rows[r * width + c]);
    }
  }
}

inline void scale_row(float* __restrict row, size_t width,
                      const float* __restrict factors) noexcept {
  for (size_t c = 0; c < width; ++c) row[c] *= factors[c];
}

inline float dot(const float* a, const float* b, size_t width) noexcept {
  PartialSums sums{};
  for (size_t c = 0; c < width; c += kChannelMultiple) {
#pragma GCC unroll 2
    for (size_t i = 0; i < kChannelMultiple; ++i) sums[i] += a[c + i] * b[c + i];
  }
  return total(sums);
}

inline RowProducts row_products(const FitRow& fit_row, size_t width) noexcept {
  const FitRow fit = fit_row;
  PartialSums xx{};
  PartialSums xp{};
  PartialSums xr{};
  PartialSums pr{};
  for (size_t c = 0; c < width; c += kChannelMultiple) {
#pragma GCC unroll 2
    for (size_t i = 0; i < kChannelMultiple; ++i) {
      xx[i] += fit.row[c + i] * fit.row[c + i];
      xp[i] += fit.row[c + i] * fit.previous[c + i];
      xr[i] += fit.row[c + i] * fit.reference[c + i];
      pr[i] += fit.previous[c + i] * fit.reference[c + i];
    }
  }
  return {.xx = total(xx), .xp = total(xp), .xr = total(xr), .pr = total(pr)};
}

inline void add_channel_products(const FitRow& fit_row, size_t width,
                                 float* __restrict products) noexcept {
  const FitRow fit = fit_row;
  for (size_t first = 0; first < width; first += kChannelMultiple) {
    float* const sums = products + first * kChannelProducts;
#pragma GCC unroll 2
    for (size_t i = 0; i < kChannelMultiple; ++i) {
      const float x = fit.row[first + i];
      const float p = fit.previous[first + i] * fit.previous_weight;
      const float r = fit.reference[first + i] * fit.reference_weight;
      sums[kXx * kChannelMultiple + i] += x * x;
      sums[kXp * kChannelMultiple + i] += x * p;
      sums[kXr * kChannelMultiple + i] += x * r;
      sums[kPp * kChannelMultiple + i] += p * p;
      sums[kPr * kChannelMultiple + i] += p * r;
      sums[kRr * kChannelMultiple + i] += r * r;
    }
  }
}

inline void take_residual(const FitRow& fit_row, size_t width, const float* previous_gains,
                          const float* reference_gains, float* residual,
                          float* __restrict sums) noexcept {
  const FitRow fit = fit_row;
  // The residual may take the row's own place. Clang would take that for an overlap, and go scalar.
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#endif
  for (size_t c = 0; c < width; ++c) {
    const float size =
        std::fabs(fit.row[c] - previous_gains[c] * fit.previous_weight * fit.previous[c] -
                  reference_gains[c] * fit.reference_weight * fit.reference[c]);
    residual[c] = size;
    sums[c] += size;
  }
}

inline size_t nearest_sketch(const Sketch* candidates, size_t count,
                             const Sketch& sketch) noexcept {
  // Each key has the distance above the complement of the index, so that one minimum finds both.
  uint32_t best = UINT32_MAX;
  for (size_t i = 0; i < count; ++i) {
    uint32_t distance = 0;
    for (size_t word = 0; word < sketch.size(); ++word) {
      distance += static_cast<uint32_t>(__builtin_popcountll(candidates[i][word] ^ sketch[word]));
    }
    const uint32_t key = distance << 16 | (0xffff - static_cast<uint32_t>(i));
    best = key < best ? key : best;
  }
  return 0xffff - (best & 0xffff);
}

inline void forecast_codes(const GroupScale* groups, size_t width, const int32_t* __restrict levels,
                           int32_t row_level, float* __restrict predictions,
                           int32_t* __restrict code_levels) noexcept {
  for (size_t first = 0; first < width; first += kGroupValues) {
    const CodeScale scale(groups[first / kGroupValues]);
    for (size_t c = first; c < first + kGroupValues; ++c) {
      code_levels[c] = levels[c] + row_level;
      scale.restate(predictions[c], code_levels[c]);
    }
  }
}

inline void allow_for_rounding(Precision precision, size_t width,
                               const float* __restrict predictions,
                               int32_t* __restrict levels) noexcept {
  const auto larger = [](int32_t a, int32_t b) { return a > b ? a : b; };
  const int32_t bias = 127 + mantissa_bits(precision);
  const int32_t finest = finest_grid(precision);
  for (size_t c = 0; c < width; ++c) {
    const int32_t exponent = __builtin_bit_cast(int32_t, predictions[c]) >> 23 & 0xff;
    const int32_t last_bit = 4 * larger(exponent - bias, finest);
    const int32_t above = levels[c] - last_bit;
    levels[c] = last_bit + larger(above, larger(above >> 1, (above >> 3) - 4));
  }
}

inline void dequantise(const GroupScale* groups, size_t width, const uint16_t* __restrict patterns,
                       uint16_t* __restrict values) noexcept {
  for (size_t first = 0; first < width; first += kGroupValues) {
    const GroupScale group = groups[first / kGroupValues];
    for (size_t c = first; c < first + kGroupValues; ++c) {
      const float value = group.value_of(patterns[c]);
      values[c] = static_cast<uint16_t>(__builtin_bit_cast(uint32_t, value) >> 16);
    }
  }
}

inline void split_fp8(Precision precision, const uint8_t* __restrict bytes, size_t count,
                      uint16_t* __restrict patterns, uint16_t* __restrict values) noexcept {
  const Fp8Format format(precision);
  for (size_t i = 0; i < count; ++i) {
    patterns[i] = Fp8Format::pattern_of(bytes[i]);
    values[i] =
        static_cast<uint16_t>(__builtin_bit_cast(uint32_t, format.tamed_value(bytes[i])) >> 16);
  }
}

inline void join_fp8(const uint16_t* __restrict patterns, size_t count,
                     uint8_t* __restrict bytes) noexcept {
  for (size_t i = 0; i < count; ++i) bytes[i] = Fp8Format::byte_of(patterns[i]);
}

inline void widen_fp8(Precision precision, const uint16_t* __restrict patterns, size_t count,
                      float* __restrict values) noexcept {
  const Fp8Format format(precision);
  for (size_t i = 0; i < count; ++i)
    values[i] = format.tamed_value(Fp8Format::byte_of(patterns[i]));
}

inline void add_half_step(Precision precision, size_t count,
                          float* __restrict predictions) noexcept {
  const int32_t bias = 127 + mantissa_bits(precision);
  const int32_t finest = finest_grid(precision);
  for (size_t i = 0; i < count; ++i) {
    const auto bits = __builtin_bit_cast(uint32_t, predictions[i]);
    const int32_t spacing = static_cast<int32_t>(bits >> 23 & 0xff) - bias;
    const auto field = static_cast<uint32_t>((spacing > finest ? spacing : finest) - 1 + 127);
    const uint32_t sign = predictions[i] < 0 ? 0x80000000U : 0;
    predictions[i] += __builtin_bit_cast(float, sign | field << 23);
  }
}

inline void split_pairs(const uint8_t* __restrict plane, size_t pairs, uint8_t* __restrict lows,
                        uint8_t* __restrict middles, uint8_t* __restrict tops) noexcept {
  const auto rotated = [plane](size_t i) {
    uint16_t value = 0;
    __builtin_memcpy(&value, plane + 2 * i, 2);
    return static_cast<uint16_t>(value << 1 | value >> 15);
  };
  for (size_t i = 0; i < pairs; ++i) {
    const uint16_t a = rotated(i);
    const uint16_t b = rotated(pairs + i);
    lows[i] = static_cast<uint8_t>(a);
    lows[pairs + i] = static_cast<uint8_t>(b);
    middles[i] = static_cast<uint8_t>((a >> 8 & 15) | (b >> 4 & 0xf0));
    tops[i] = static_cast<uint8_t>(a >> 12 | (b >> 8 & 0xf0));
  }
}

inline void join_pairs(const uint8_t* __restrict lows, const uint8_t* __restrict middles,
                       const uint8_t* __restrict tops, size_t pairs, uint8_t* __restrict first,
                       uint8_t* __restrict second) noexcept {
  const auto put = [](uint16_t rotated, uint8_t* to) {
    const auto value = static_cast<uint16_t>(rotated >> 1 | rotated << 15);
    __builtin_memcpy(to, &value, 2);
  };
  for (size_t i = 0; i < pairs; ++i) {
    const auto high = static_cast<uint16_t>(tops[i] << 8 | middles[i]);
    put(static_cast<uint16_t>(lows[i] | (high << 8 & 0x0f00) | (high << 4 & 0xf000)),
        first + 2 * i);
    put(static_cast<uint16_t>(lows[pairs + i] | (high << 4 & 0x0f00) | (high & 0xf000)),
        second + 2 * i);
  }
}

inline LoopKernels loop_kernels() {
  return {.sum_channels = sum_channels,
          .centre = centre,
          .scale_row = scale_row,
          .row_products = row_products,
          .add_channel_products = add_channel_products,
          .take_residual = take_residual,
          .dot = dot,
          .nearest_sketch = nearest_sketch,
          .forecast_codes = forecast_codes,
          .allow_for_rounding = allow_for_rounding,
          .dequantise = dequantise,
          .split_fp8 = split_fp8,
          .join_fp8 = join_fp8,
          .widen_fp8 = widen_fp8,
          .add_half_step = add_half_step,
          .split_pairs = split_pairs,
          .join_pairs = join_pairs};
}
