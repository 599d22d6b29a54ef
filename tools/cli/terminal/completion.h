#pragma once

#include <span>

#include "tools/cli/terminal/options.h"

namespace kvtrie {

struct CompletedCommand {
  std::string name;
  std::string summary;
  std::vector<Options::Flag> flags;
};

// Returns a completion script for bash, zsh or fish. Throws for another shell.
std::string completion_script(std::string_view shell, std::span<const CompletedCommand> commands);

}  // namespace kvtrie
