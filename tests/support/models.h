#pragma once

#include "codec/model/model_forecaster.h"

namespace kvtrie::test {

// Three layers with every option, and a vocabulary that is no whole number of panels.
ModelShape small_shape();

// Weights that are made with integers alone, and so the same on any machine. With `wild`, a few are
// large enough to overflow.
std::unique_ptr<const ModelWeights> made_up_weights(const ModelShape& shape = small_shape(),
                                                    uint64_t seed = 1, bool wild = false);

std::vector<Token> made_up_text(size_t count, uint64_t seed);

// Each plane as an engine would save it that differs a little from the pass, and for another
// `jitter` in another way.
std::vector<Bytes> cache_of(PortableModel& model, std::span<const Token> tokens, ElementType type,
                            uint64_t jitter = 0);

}  // namespace kvtrie::test
