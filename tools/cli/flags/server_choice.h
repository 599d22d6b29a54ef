#pragma once

#include "tools/cli/flags/model_flags.h"
#include "tools/engine/model_runner.h"

namespace kvtrie {

// The flags by which a command runs its model in a llama-server, in place of the linked engine.
class ServerChoice {
 public:
  void declare(Options& options);
  bool is_given() const { return program_ || upstream_; }
  bool is_used() const { return is_given() || !has_linked_engine(); }
  bool has_upstream() const { return upstream_.has_value(); }

  // Returns those of the server's flags that kvtrie has too, since it must know of them. The server
  // is then given them as if they had come before the `--`.
  std::vector<std::string> take_own_flags();
  // Completes the model's settings from the server's flags, or from the server that runs.
  void complete(ModelSettings& settings, Context& context) const;
  // Returns the way to the server, which is started when it is first needed.
  std::shared_ptr<ServerAccess> open(const ModelFlags& model, const RunnerOptions& options,
                                     Context& context) const;

 private:
  std::optional<std::string> program_;
  std::optional<std::string> upstream_;
  std::optional<std::string> slot_folder_;
  std::vector<std::string> arguments_;
};

}  // namespace kvtrie
