#pragma once

#include <string>

#include "format/session.h"
#include "tools/interchange/llama_state.h"

namespace kvtrie {

// What the importers make of a file. Every file can be packed: one that none knows is opaque.
struct Import {
  CacheLayout layout;
  SessionInfo info;  // the format, and what the file itself tells of its origin and identity
  std::optional<LlamaState> llama;
  std::string warning;  // for the user, after the file's name; empty if all was understood
};

Import import_file(const Source& file);

}  // namespace kvtrie
