#pragma once

#include "tools/cli/context.h"
#include "tools/cli/terminal/json.h"
#include "tools/engine/measuring.h"

namespace kvtrie {

// These say what a model did, as a line and as JSON.
std::string describe(const Prefill& prefill);
Json json_of(const Prefill& prefill);
std::string describe(const Fidelity& fidelity);
Json json_of(const Fidelity& fidelity);

void warn_recomputed(Context& context, const std::string& name);

}  // namespace kvtrie
