#include "tools/formats/dequantise.h"

#include <cmath>

namespace kvtrie {

std::vector<float> unpack_codes(ByteView codes, uint32_t bits, std::span<const float> scales,
                                std::span<const float> biases) {
  std::vector<float> values(codes.size() * 8 / bits);
  const size_t group = values.size() / scales.size();
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t byte = i * bits / 8;
    const uint32_t pair =
        codes[byte] | (byte + 1 < codes.size() ? uint32_t{codes[byte + 1]} << 8 : 0);
    const uint32_t code = pair >> (i * bits % 8) & ((1U << bits) - 1);
    values[i] = scales[i / group] * static_cast<float>(code) + biases[i / group];
  }
  return values;
}

void undo_hadamard(std::span<float> values, uint32_t size) {
  for (size_t half = 1; half < size; half *= 2) {
    for (size_t start = 0; start < values.size(); start += 2 * half) {
      for (size_t i = start; i < start + half; ++i) {
        const float sum = values[i] + values[i + half];
        values[i + half] = values[i] - values[i + half];
        values[i] = sum;
      }
    }
  }
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  for (float& value : values) value *= scale;
}

}  // namespace kvtrie
