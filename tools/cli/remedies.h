#pragma once

#include "codec/error.h"

namespace kvtrie {

// Words a remedy in terms of commands and flags.
std::string_view command_line_remedy(Remedy remedy);

}  // namespace kvtrie
