#pragma once

#include <vector>

#include "codec/bytes.h"

namespace kvtrie {

// Returns the values of codes as mlx packs them: a stream of bits from the lowest, with a scale and
// a bias for each group.
std::vector<float> unpack_codes(ByteView codes, uint32_t bits, std::span<const float> scales,
                                std::span<const float> biases);

// Applies llama.cpp's Hadamard transform, which is its own inverse, to each run of `size` values.
void undo_hadamard(std::span<float> values, uint32_t size);

}  // namespace kvtrie
