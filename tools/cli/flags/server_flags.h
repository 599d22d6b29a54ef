#pragma once

#include "tools/cli/command.h"

namespace kvtrie {

// llama.cpp reads underscores in a flag as dashes. This returns the word as it reads it.
std::string canonical_server_word(std::string word);

// Reads the flags that llama-server is started with, and the environment's that stand for them.
class ServerFlags {
 public:
  explicit ServerFlags(Operands arguments) : arguments_(arguments) {}

  // Returns the last value that any of the names is given, or else that of the variable.
  std::optional<std::string> value(std::initializer_list<std::string_view> names,
                                   const char* variable = nullptr) const;

  // Returns the text of the flags that change a cache, beside its adapters and its RoPE.
  std::vector<std::string> other_settings() const;
  std::string api_prefix() const;
  // Returns the Hugging Face repository that the model comes from, if any.
  std::optional<std::string> repository() const;
  bool may_download() const;
  // Returns why no proxy can stand in front of this server, or else nothing.
  std::optional<std::string> obstacle() const;
  // Returns the arguments without those flags, each of which has one value.
  std::vector<std::string> without(std::initializer_list<std::string_view> names) const;

  // Returns after how many idle seconds the server unloads its model, if it does.
  std::optional<double> sleep_seconds() const;
  // Returns how many cells that many slots share, if that is more than each may use, or else 0.
  uint32_t shared_cells(uint32_t slots) const;
  // Returns the shortest run of tokens that it moves for reuse, or 0 if it moves none.
  uint32_t min_chunk() const;
  // Returns whether the server offers tools or MCP with no key, and was not told that it may.
  bool has_unguarded_tools() const;
  bool allows_unauthenticated_tools() const;

 private:
  // Returns the state that the last of these flags sets, or else the first of the variables.
  bool is_on(std::initializer_list<std::string_view> on,
             std::initializer_list<std::string_view> off,
             std::initializer_list<const char*> variables) const;

  Operands arguments_;
};

}  // namespace kvtrie
