#pragma once

#include "tools/cli/flags/model_flags.h"
#include "tools/engine/model_runner.h"

namespace kvtrie {

// The flags of the commands that may run a model: those of the model, and those of llama.cpp.
class EngineFlags {
 public:
  void declare(Options& options);
  // `pack` takes only the model's flags, and runs it as llama.cpp does by default.
  void declare_model(Options& options) { model_.declare(options); }
  // Reads the model, and returns a runner that has not loaded it yet.
  ModelRunner& load(Context& context, bool requires_model);

  bool has_model() const { return model_.is_given(); }
  const ModelSpec& model() const { return model_.spec(); }
  EngineOptions& engine_options() { return options_.engine; }
  ModelRunner& runner() { return *runner_; }

 private:
  ModelFlags model_;
  RunnerOptions options_;
  std::optional<ModelRunner> runner_;
};

}  // namespace kvtrie
