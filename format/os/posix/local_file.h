#pragma once

#include "format/os/file.h"
#include "format/os/posix/descriptor.h"

namespace kvtrie {

// Returns a File for a regular file that is open already. Errors call it `name`.
std::unique_ptr<File> adopt_file(Descriptor descriptor, const std::filesystem::path& name);

}  // namespace kvtrie
