#pragma once

#include <string>

#include "format/session_writer.h"
#include "tools/interchange/llama_state.h"

namespace kvtrie {

// What the importers make of a file. Every file can be packed: one that none knows is opaque.
struct Import {
  CacheLayout layout;
  SessionInfo info;  // the format, and what the file itself tells of its origin and identity
  std::optional<LlamaState> llama;
  std::vector<Token> tokens;
  bool is_batch = false;
  std::string warning;  // for the user, after the file's name; empty if all was understood

  // For a file that has none. Throws, naming `owner`, unless they can be its tokens.
  void give_tokens(std::vector<Token> given, std::string_view owner);
  PackResult pack(const Source& file, SessionWriter& writer, bool replace,
                  Surprisals surprisals = {}) const {
    return writer.pack(file, layout, info, replace, std::move(surprisals), tokens);
  }
};

Import import_file(const Source& file);

}  // namespace kvtrie
