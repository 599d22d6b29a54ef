// This is the source of those kernels in forward.h that compilers vectorise well. It is included
// inside a namespace, once for each target.

// Returns exp(x) to within 4e-6, by a Taylor series. The bounds keep subnormals away, and a NaN
// takes the lower.
inline float portable_exp(float x) {
  const float wanted = x * 0x1.715476p0F;
  const float raised = wanted > -80 ? wanted : -80;
  const float power = raised < 80 ? raised : 80;
  const float shifted = power + 0x1.8p23F;
  const float f = power - (shifted - 0x1.8p23F);
  const float value =
      1 +
      f * (0x1.62e43p-1F +
           f * (0x1.ebfbep-3F + f * (0x1.c6b08ep-5F + f * (0x1.3b2ab6p-7F + f * 0x1.5d87fep-10F))));
  return __builtin_bit_cast(
      float, __builtin_bit_cast(uint32_t, value) + (__builtin_bit_cast(uint32_t, shifted) << 23));
}

inline Exponentials exponentiate(float* __restrict scores, size_t count) noexcept {
  constexpr float kLowest = -0x1p30F;
  const size_t padded = panels_for(count) * kPanel;
  for (size_t i = count; i < padded; ++i) scores[i] = kLowest;
  float lanes[kPanel];
  for (float& lane : lanes) lane = kLowest;
  for (size_t first = 0; first < padded; first += kPanel) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kPanel; ++i)
      lanes[i] = scores[first + i] > lanes[i] ? scores[first + i] : lanes[i];
  }
  Exponentials result{.top = kLowest, .sum = 0};
  for (const float lane : lanes) result.top = lane > result.top ? lane : result.top;
  for (size_t i = 0; i < padded; ++i) scores[i] = portable_exp(scores[i] - result.top);
  for (size_t i = count; i < padded; ++i) scores[i] = 0;
  for (float& lane : lanes) lane = 0;
  for (size_t first = 0; first < padded; first += kPanel) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kPanel; ++i) lanes[i] += scores[first + i];
  }
  for (const float lane : lanes) result.sum += lane;
  return result;
}

inline void gate(float* __restrict gates, const float* __restrict values, size_t count) noexcept {
  for (size_t i = 0; i < count; ++i)
    gates[i] = gates[i] / (1 + portable_exp(-gates[i])) * values[i];
}
