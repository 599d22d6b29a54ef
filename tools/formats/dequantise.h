#pragma once

#include <vector>

#include "codec/bytes.h"

namespace kvtrie {

// As mlx packs them: a stream of bits from the lowest, with a scale and a bias for each group.
std::vector<float> unpack_codes(ByteView codes, uint32_t bits, std::span<const float> scales,
                                std::span<const float> biases);

// llama.cpp's transform of each `size` values, which is its own inverse.
void undo_hadamard(std::span<float> values, uint32_t size);

}  // namespace kvtrie
