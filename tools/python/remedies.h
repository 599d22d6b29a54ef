#pragma once

#include "codec/error.h"

namespace kvtrie {

// Words a remedy in terms of the Python package's methods and keywords.
std::string_view python_remedy(Remedy remedy);

}  // namespace kvtrie
