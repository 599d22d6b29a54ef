#pragma once

#include "tools/cli/command.h"

namespace kvtrie {

// These are the operands of `train`, sorted by what their files hold.
struct TrainingInputs {
  std::vector<std::filesystem::path> caches;
  std::vector<std::filesystem::path> archives;
  std::vector<std::pair<std::filesystem::path, std::string>> texts;
};

// A folder stands for its files, of which those that cannot serve are left out with a warning.
// Throws if a file that is named cannot serve, as a text cannot without a model.
TrainingInputs read_training_inputs(Operands operands, const std::string& output, bool has_model,
                                    Context& context);

}  // namespace kvtrie
