#pragma once

#include "format/container/archive.h"

namespace kvtrie {

// These throw if writing `path` would destroy a folder, a file without `overwrite`, or the archive.
void check_output(FileSystem& files, const std::filesystem::path& path, bool overwrite);
void check_output(FileSystem& files, const Archive& archive, const std::filesystem::path& path,
                  bool overwrite);
[[noreturn]] void refuse_existing(const std::filesystem::path& path);

}  // namespace kvtrie
