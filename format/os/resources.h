#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace kvtrie {

// Returns how much more memory can be filled before the machine or the container runs short.
uint64_t available_memory();
// Returns how much more this process may allocate under its own limits, or UINT64_MAX.
uint64_t allocatable_memory();

// Returns a folder whose files are kept in memory, if the system has one.
std::optional<std::filesystem::path> memory_folder();

// Raises the limit on open files as far as is allowed, and returns it.
uint64_t raise_open_file_limit();
// Makes the threads that are started from now on take little address space.
void economise_on_threads();
// Lets other work go before the calling thread, and before the threads that it starts.
void lower_thread_priority();

}  // namespace kvtrie
