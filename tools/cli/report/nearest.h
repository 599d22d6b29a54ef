#pragma once

#include "tools/cli/context.h"

namespace kvtrie {

// Prints the sessions of the same model that begin with the most of this one's tokens. Each comes
// with the paper's d, the surprisal in bits of what they have in common, so a higher d is nearer.
void print_nearest(Archive& archive, const std::string& name, size_t most, Context& context);

}  // namespace kvtrie
