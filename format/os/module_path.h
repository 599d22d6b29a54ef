#pragma once

#include <filesystem>

namespace kvtrie {

// Returns the path of a module or a helper program. The parts of kvtrie that bring large libraries
// are files of their own, which lie in `lib/kvtrie` or `lib` beside the folder of the program or
// library that has this function.
std::filesystem::path module_path(const char* name);

}  // namespace kvtrie
