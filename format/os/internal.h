#pragma once

// Only the .cpp files of this folder, and of those below it, include this header.

#include <filesystem>
#include <memory>

#include "format/os/file.h"

namespace kvtrie {

// `timeout` signals a program and then its group. Two signals this close are one request.
constexpr uint16_t kSameRequestMs = 100;

// Returns the path of the program or shared library that has this function.
std::filesystem::path own_binary();

// Returns a nameless file of that size in memory, or null if the system has none or refuses, as it
// does past the limit on a file's size.
std::unique_ptr<File> create_memory_file(uint64_t size_bytes);

// Returns true only the first time that this process asks about the folder. Each is searched once
// for the temporary files of dead processes, so that writing many files there takes linear time.
bool is_first_visit(const std::filesystem::path& folder);

// These throw kIo. `cause` is the system's own text.
[[noreturn]] void fail_on_file(std::string_view action, const std::filesystem::path& path,
                               std::string_view cause, bool is_disk_full);
[[noreturn]] void fail_for_want_of_locks(const std::filesystem::path& path);
[[noreturn]] void fail_as_changed(const std::filesystem::path& path);

inline std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace kvtrie
