#pragma once

// Where a file system has no nameless files, as on macOS, NFS and SMB, a new file has a temporary
// name until it is published: .kvtrie-MACHINE-XXXXXX. Its process holds its lock all that time, so
// a file of that name whose lock is free was left by a process that died. Only the machine that
// made a file may judge so, because some mounts keep each machine's locks to itself.

#include <filesystem>

#include "format/os/posix/descriptor.h"

namespace kvtrie {

struct TemporaryFile {
  Descriptor descriptor{-1};  // It has no number if the file could not be created.
  std::filesystem::path name;
  bool is_locked = false;  // It is false on a file system that has no locks.
  int error = 0;
};

TemporaryFile create_temporary_file(const std::filesystem::path& folder);

// Removes the temporary files that dead processes of this machine left in the folder.
void sweep_temporary_files(const std::filesystem::path& folder);

}  // namespace kvtrie
