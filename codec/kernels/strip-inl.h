// This is the source of the kernels in strip.h. It is included inside a namespace, once for each
// target.

// Compilers find no good shuffles for short strides by themselves.
using Eight [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
static_assert(sizeof(Eight) == 32 && alignof(Eight) == 4);

inline void guess(const int32_t* __restrict sums, TileScales tile, StripShape shape,
                  float* __restrict guesses) noexcept {
  for (size_t slot = 0; slot < shape.slots; ++slot, sums += kRowSums, guesses += shape.width) {
#pragma GCC unroll 2
    for (size_t i = 0; i < kTile; ++i)
      guesses[i] = static_cast<float>(sums[i]) * tile.scales[i] + tile.means[i];
  }
}

inline void make_features(const float* __restrict values, TileScales tile, StripShape shape,
                          int16_t* __restrict features, size_t feature_stride) noexcept {
  for (size_t slot = 0; slot < shape.slots;
       ++slot, values += shape.width, features += feature_stride) {
#pragma GCC unroll 2
    for (size_t i = 0; i < kTile; ++i) {
      const float scaled = (values[i] - tile.means[i]) * tile.scales[i];
      const float raised = scaled < -32767.0F ? -32767.0F : scaled;
      const float kept = raised > 32767.0F ? 32767.0F : raised;
      // The sum has the nearest integer in its low bits.
      features[i] = static_cast<int16_t>(__builtin_bit_cast(uint32_t, kept + 0x1.8p23F));
    }
  }
}

inline void mix(const StripMix& strip_mix, size_t first_slot, StripShape shape,
                float* __restrict predictions) noexcept {
  const StripMix from = strip_mix;
  const size_t width = shape.width;
  for (size_t slot = first_slot; slot < first_slot + shape.slots; ++slot, predictions += width) {
    const float* const first = from.first + slot * width;
    if (slot < kBatchRows) {
      __builtin_memcpy(predictions, first, width * sizeof(float));
      continue;
    }
    const float* const a = from.surprises + from.references[2 * slot] * width;
    const float* const b = from.surprises + from.references[2 * slot + 1] * width;
    const float a_weight = static_cast<float>(from.first_weights[slot]) / kUnitSurpriseWeight;
    const float b_weight = static_cast<float>(from.second_weights[slot]) / kUnitSurpriseWeight;
    for (size_t at = 0; at < width; at += kTile) {
#pragma GCC unroll 2
      for (size_t i = 0; i < kTile; ++i)
        predictions[at + i] = (first[at + i] + a_weight * a[at + i]) + b_weight * b[at + i];
    }
  }
}

inline void rotate_pairs(const float* cosines, const float* sines, float direction, size_t count,
                         float* values) noexcept {
  for (size_t at = 0; at < count; at += 8) {
    const Eight own = *reinterpret_cast<Eight*>(values + at);
    const Eight partners = __builtin_shufflevector(own, own, 1, 0, 3, 2, 5, 4, 7, 6);
    *reinterpret_cast<Eight*>(values + at) =
        own * *reinterpret_cast<const Eight*>(cosines + at) +
        partners * (*reinterpret_cast<const Eight*>(sines + at) * direction);
  }
}

inline void hadamard(float* values, size_t count, size_t size) noexcept {
  size_t half = 1;
  if (size >= 8) {
    for (float* at = values; at != values + count; at += 8) {
      Eight v = *reinterpret_cast<Eight*>(at);
      v = __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6) +
          v * Eight{1, -1, 1, -1, 1, -1, 1, -1};
      v = __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5) +
          v * Eight{1, 1, -1, -1, 1, 1, -1, -1};
      v = __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3) +
          v * Eight{1, 1, 1, 1, -1, -1, -1, -1};
      *reinterpret_cast<Eight*>(at) = v;
    }
    half = 8;
  }
  for (; half < size; half *= 2) {
    for (float* low = values; low != values + count; low += 2 * half) {
      for (size_t i = 0; i < half && half < 8; ++i) {
        const float high = low[i + half];
        low[i + half] = low[i] - high;
        low[i] += high;
      }
      for (size_t i = 0; i + 8 <= half; i += 8) {
        const Eight a = *reinterpret_cast<Eight*>(low + i);
        const Eight b = *reinterpret_cast<Eight*>(low + i + half);
        *reinterpret_cast<Eight*>(low + i) = a + b;
        *reinterpret_cast<Eight*>(low + i + half) = a - b;
      }
    }
  }
  const int stages = __builtin_ctzll(size);
  const float factor =
      (stages % 2 != 0 ? 0x1.6a09e6p-1F : 1) / static_cast<float>(1U << stages / 2);
  for (size_t i = 0; i < count; ++i) values[i] *= factor;
}

inline void forecast(const int32_t* __restrict levels, const int8_t* __restrict row_levels,
                     uint32_t nudge, StripShape shape, float* __restrict predictions,
                     int32_t* __restrict sums) noexcept {
  for (size_t slot = 0; slot < shape.slots; ++slot) {
    const int32_t row_level = row_levels[slot];  // NOLINT(*-signed-char-misuse)
    for (size_t at = 0; at < shape.width; at += kTile, predictions += kTile, sums += kTile) {
#pragma GCC unroll 2
      for (size_t i = 0; i < kTile; ++i) {
        sums[i] = levels[at + i] + row_level;
        predictions[i] =
            __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, predictions[i]) + nudge);
      }
    }
  }
}

inline void subtract(const float* __restrict a, const float* __restrict b, size_t count,
                     float* __restrict differences) noexcept {
  for (size_t i = 0; i < count; ++i) differences[i] = a[i] - b[i];
}

inline int32_t dot(const int16_t* a, const int16_t* b, size_t count) noexcept {
  int32_t sum = 0;
  for (size_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

inline StripKernels strip_kernels() {
  return {.guess = guess,
          .make_features = make_features,
          .mix = mix,
          .rotate_pairs = rotate_pairs,
          .hadamard = hadamard,
          .forecast = forecast,
          .subtract = subtract,
          .dot = dot};
}
