#pragma once

#include "tools/cli/context.h"

namespace kvtrie {

// Prints the sessions of the same model that begin with the most of this one's tokens, each with
// the paper's d of what they have in common. That grows with it, so a higher d is nearer.
void print_nearest(Archive& archive, const std::string& name, size_t most, Context& context);

}  // namespace kvtrie
