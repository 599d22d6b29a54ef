#pragma once

#include <filesystem>

#include "tools/cli/command.h"

namespace kvtrie {

// Returns the regular files at any depth of a folder, in order. It warns of whatever else is there.
std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder, Context& context);

}  // namespace kvtrie
