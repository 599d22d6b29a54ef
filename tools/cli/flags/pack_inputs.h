#pragma once

#include <filesystem>

#include "tools/cli/command.h"

namespace kvtrie {

// The flags that say what `pack` takes.
class InputFlags {
 public:
  void declare(Options& options);
  // Finds and checks every input, before anything is written.
  std::vector<NewSession> find(const std::string& archive, Operands paths, Context& context) const;

 private:
  std::optional<std::string> name_;
  std::optional<std::string> tokens_;
  std::optional<std::string> manifest_;
};

}  // namespace kvtrie
