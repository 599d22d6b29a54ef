#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>

namespace kvtrie {

// The settings and limits of the calling process. This needs no other part of kvtrie, so a helper
// program or a module can compile this_process.cpp alone.

// These set a variable for this process and for the children that it starts later. The second
// keeps a value that is there already.
void set_environment(const char* name, const char* value);
void set_environment_default(const char* name, const char* value);

// Returns where this user's programs keep what only saves time, or an empty path.
std::filesystem::path user_cache_folder();

// A helper program limits itself with these. Windows has no helper, and does not define them.
// The first makes allocations fail once the process has `size_bytes` in all.
void limit_own_memory(uint64_t size_bytes);
void disable_core_dumps();
// Ends the process after `time`, unless this is called again before then.
void set_watchdog(std::chrono::seconds time);

// In a program that `run_helper` started, returns the path that opens its file number `index`.
std::string inherited_file_path(size_t index);

}  // namespace kvtrie
