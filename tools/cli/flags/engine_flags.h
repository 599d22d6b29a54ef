#pragma once

#include "tools/cli/flags/server_choice.h"

namespace kvtrie {

// The flags of the commands that may run a model: those of the model, and those of llama.cpp.
class EngineFlags {
 public:
  void declare(Options& options);
  // `label` needs logits, which only the linked engine gives.
  void declare_linked(Options& options);
  // `pack` and `compact` take only the flags that say which model runs, and where.
  void declare_model(Options& options);
  // Settles which model is meant, which the server's flags may tell. It comes before all below.
  void resolve(Context& context);
  // A command that only measures calls this, so that a server goes on from a sliding window of any
  // length.
  void prepare_for_trials() {
    options_.engine.full_window = options_.engine.full_window || uses_server();
  }
  // Reads the model, and returns a runner that has not loaded it yet.
  ModelRunner& load(Context& context, bool requires_model);

  bool has_model() const { return model_.is_given(); }
  bool names_server() const { return server_.is_given(); }
  bool uses_server() const { return server_.is_used(); }
  const ModelSpec& model() const { return model_.spec(); }
  EngineOptions& engine_options() { return options_.engine; }
  ModelRunner& runner() { return *runner_; }

 private:
  void declare_llama(Options& options);

  ModelFlags model_;
  ServerChoice server_;
  bool needs_linked_ = false;
  RunnerOptions options_;
  std::optional<ModelRunner> runner_;
};

}  // namespace kvtrie
