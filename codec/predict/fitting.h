#pragma once

#include <algorithm>
#include <array>

#include "codec/half.h"

namespace kvtrie {

// The encoder's fitters share these helpers. They use no libm, so every machine writes the same
// bytes.

// This is the scale of the coder's distribution, Student's t with 15 degrees of freedom, divided by
// its mean absolute deviation.
constexpr float kScalePerDeviation = 1.19F;
// Below this no deviation is told from 0; it keeps standardised values finite.
constexpr float kLeastDeviation = 0x1p-30F;

template <class Integer>
Integer quantise(float value, float lowest, float highest) {
  const float kept = value > lowest ? std::min(value, highest) : lowest;  // NaN becomes `lowest`
  return static_cast<Integer>(kept + (kept < 0 ? -0.5F : 0.5F));
}

// Returns 2^(level / 4).
inline float scale_of_level(int level) {
  constexpr std::array<float, 4> kQuarterOctaves{1, 1.189207F, 1.414214F, 1.681793F};
  return power_of_two(level >> 2) * kQuarterOctaves[level & 3];
}

struct WeightPair {
  float first;
  float second;
};

// Returns the least-squares weights for x from a and b, given their sums of products, drawn towards
// `prior` with the strength `ridge`.
inline WeightPair solve_pair(float aa, float ab, float bb, float xa, float xb, float ridge,
                             float prior) {
  aa += ridge;
  bb += ridge;
  xa += ridge * prior;
  xb += ridge * prior;
  const float determinant = aa * bb - ab * ab;
  if (!(determinant > 0)) return {.first = prior, .second = prior};
  return {.first = (xa * bb - xb * ab) / determinant, .second = (xb * aa - xa * ab) / determinant};
}

}  // namespace kvtrie
