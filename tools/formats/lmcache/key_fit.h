#pragma once

// A chunk of LMCache's does not say at which position it begins, nor which channels RoPE has
// paired. Both show in its keys: before RoPE, each pair of channels has a mean that hardly depends
// on the text, and a profile knows it. RoPE turns that mean by an angle that tells the position.

#include <optional>

#include "codec/block_shape.h"
#include "codec/profile/predictor.h"

namespace kvtrie {

// This is what a profile knows of one layer's keys. The means are by place.
struct UsualKeys {
  const Frame* frame = nullptr;
  std::span<const float> means;
};

struct KeyFit {
  uint32_t position = 0;  // of the first row
  bool has_other_pairing = false;
};

// Returns, for each channel of a key as the profile has it, the channel that holds its value in an
// engine of the other pairing. transformers and vLLM pair the halves of a head, and llama.cpp pairs
// neighbours in some models.
std::vector<uint32_t> other_pairing(std::span<const UsualKeys> layers);

// Returns the pairing, and the multiple of `rows` at which the keys begin. It returns nothing
// unless every layer is like the profile's and the angles agree, as with another model or RoPE.
// `keys` has `rows` rows of each layer in turn, and `shape` must take floats.
std::optional<KeyFit> fit_keys(std::span<const UsualKeys> layers, PlaneShape shape, uint32_t rows,
                               ByteView keys);

}  // namespace kvtrie
