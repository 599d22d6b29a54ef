#pragma once

#include "tools/formats/llama/llama_state.h"

namespace kvtrie {

// A server takes any file of the right shape. RoPE flags, rotation, control vectors and a model
// that was replaced on disk show in none of its routes, but they do in the rows that it computes.

// Throws kModelMismatch unless the stored file begins with nearly the rows that the server has just
// saved. A state with no rows from the start passes.
void check_first_rows(const Source& stored, bool is_lossy, const Source& fresh);

}  // namespace kvtrie
