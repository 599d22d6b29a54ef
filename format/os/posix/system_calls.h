#pragma once

// These are the calls that differ between Linux and macOS. linux/ and macos/ each define them all.
// Those that return an int give 0 or an error number.

#include <sys/stat.h>
#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>

#include "format/os/posix/descriptor.h"

namespace kvtrie {

// Returns a private file in the folder that has no name, or none if the system has no such files.
Descriptor create_nameless_file(const std::filesystem::path& folder);
int link_nameless_file(int descriptor, const std::filesystem::path& name);
// Returns a nameless file that is kept in memory as far as the system can, or none.
Descriptor create_memory_descriptor();
// Renames in one step, but gives EEXIST if the name is taken.
int rename_exclusively(const std::filesystem::path& from, const std::filesystem::path& to);

// Returns once the disk itself, and not only its cache, has the file's data.
int sync_data(int descriptor);
// Claims the disk space for a file of that size, where that is of any use. The size may change.
int claim_space(int descriptor, uint64_t size_bytes);
int free_space(int descriptor, uint64_t offset, uint64_t size_bytes);

timespec modification_time(const struct stat& info);
timespec change_time(const struct stat& info);

// Sends part of a file to a stream without copying it, and returns what `write` would.
ssize_t send_file(int stream, int file, uint64_t offset, size_t size_bytes);
// Makes a pipe hold more, and does nothing to another stream.
void widen_pipe(int stream);

// Returns a TCP socket that no child inherits.
Descriptor create_socket();

// Returns text that tells this machine from others of its name, or an empty string.
std::string machine_id();
std::filesystem::path own_program();

// The parent calls the first before fork, and the child gives its result to the second before exec.
// The child is then killed when the parent ends. The second allocates nothing, and may fail.
int64_t parent_watch();
bool end_with_parent(int64_t watch);

}  // namespace kvtrie
