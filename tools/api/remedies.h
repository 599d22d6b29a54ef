#pragma once

#include "codec/error.h"

namespace kvtrie {

// Words a remedy in terms of the C++ API's functions and options.
std::string_view cpp_remedy(Remedy remedy);

}  // namespace kvtrie
