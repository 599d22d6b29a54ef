#pragma once

#include "tools/cli/flags/coding_flags.h"
#include "tools/cli/flags/model_flags.h"
#include "tools/serve/counters.h"
#include "tools/serve/llama/server_traits.h"

namespace kvtrie {

// Finds out which model a server runs: from its own files where they can be read, else from the
// flags.
class ServedModelFlags {
 public:
  void declare(Options& options) { given_.declare(options); }
  // Takes in the flags that the server is started with, if kvtrie starts it.
  void load(Operands server_arguments, CodingFlags& coding, Context& context);

  // This is for one of a router's servers, whose flags the router tells.
  static ServedModelFlags of_routed(Operands server_arguments);

  const ModelFlags& given() const { return given_; }
  // The flags that were given here, and not to the server.
  const std::vector<std::string>& arguments() const { return arguments_; }
  // Throws if the model cannot be known.
  ServedModel identify(const std::string& path, const std::vector<Adapter>& adapters,
                       uint32_t context_tokens, Counters& counters, Context& context);

 private:
  void read_server_flags(Operands server_arguments);
  std::string projector(Context& context) const;
  std::string file_for(const std::string& path, Counters& counters, Context& context);

  ModelFlags given_;
  std::vector<std::string> arguments_;
  // These are the server's other flags that change a cache.
  std::vector<std::string> other_settings_;
  // These are the server's --mmproj, and the repository that it takes one from without that.
  std::optional<std::string> projector_path_;
  std::optional<std::string> repository_;
  std::optional<std::string> first_path_;  // that the server named
};

}  // namespace kvtrie
