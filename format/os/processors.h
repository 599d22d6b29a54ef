#pragma once

#include <cstddef>

namespace kvtrie {

// Returns the number of cores that this process may run on, or 0 if that is unknown.
size_t usable_processors();

}  // namespace kvtrie
