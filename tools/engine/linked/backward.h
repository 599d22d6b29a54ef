#pragma once

#include "tools/engine/linked/tape.h"

namespace kvtrie {

// Carries the gradient of the logits back to the cache, whose first `context` cells were filled
// before the run. It knows the operations of transformers with flash attention; any other passes
// nothing back, so a block of experts or a recurrent layer counts only by the path around it.
std::vector<PlaneGradient> backward(Tape& tape, const Floats& logit_gradient, size_t context,
                                    const LinearAlgebra& algebra);

// Adds the gradients of an attention node's Q, K and V to the tape.
void attention_backward(Tape& tape, const ggml_tensor& node, const Floats& gradient,
                        const LinearAlgebra& algebra);

}  // namespace kvtrie
