#pragma once

#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/flags/store_flags.h"

namespace kvtrie {

// --prompt and --file.
struct TextFlags {
  std::optional<std::string> prompt;
  std::optional<std::string> file;

  void declare(Options& options, const char* help);
  // Returns the text, if either flag was given.
  std::optional<std::string> read() const;
};

// The flags that `capture` and `resume` share: a text, the prefix that may be restored for it, the
// engine that prefills the rest, and how the result is stored.
class PromptFlags {
 public:
  void declare(Options& options);
  // `stores` tells whether the command will store what it restores.
  ModelRunner& load(Context& context, bool stores);

  TrustPolicy trust() const;
  bool records_surprisals() const;
  IngestPolicy ingest_policy();

  TextFlags text;
  StoreFlags store;
  EngineFlags engine;

 private:
  std::optional<Origin> trust_;
  bool no_surprisal_ = false;
  bool stores_ = false;
};

}  // namespace kvtrie
