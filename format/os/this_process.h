#pragma once

#include <filesystem>

namespace kvtrie {

// The settings of the calling process. On POSIX this needs no other part of kvtrie, so the engine's
// module can compile this_process.cpp alone.

// These set a variable for this process and for the children that it starts later. The second
// keeps a value that is there already.
void set_environment(const char* name, const char* value);
void set_environment_default(const char* name, const char* value);

// Returns where this user's programs keep what only saves time, or an empty path.
std::filesystem::path user_cache_folder();

}  // namespace kvtrie
