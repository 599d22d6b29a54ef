#pragma once

#include "tools/cli/context.h"

namespace kvtrie {

// These print what `inspect` shows of a file that is no archive.
void inspect_cache(const File& file, Context& context);
void inspect_profile(const File& file, Context& context);

}  // namespace kvtrie
