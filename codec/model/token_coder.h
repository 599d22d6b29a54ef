#pragma once

#include "codec/model/portable_model.h"

namespace kvtrie {

// Tokens are range-coded here under the model's own probabilities (spec/model.md). Both functions
// tell `on_tokens` of each batch, and it may throw.
using TokenObserver = std::function<void(size_t)>;

// Returns the code of `tokens`. There must be at least one, and each must be in the vocabulary.
Bytes encode_tokens(PortableModel& model, std::span<const Token> tokens,
                    const TokenObserver& on_tokens);
// Returns the `count` tokens in `coded`, which is untrusted. Decoding goes token by token, so it
// takes as long as generating them.
std::vector<Token> decode_tokens(PortableModel& model, ByteView coded, size_t count,
                                 const TokenObserver& on_tokens);

}  // namespace kvtrie
