#pragma once

#include <string>

#include "format/session/session_writer.h"
#include "tools/formats/llama/llama_state.h"

namespace kvtrie {

constexpr const char* kOpaqueFormat = "opaque";

// An import is what a cache format makes of a file.
struct Import {
  CacheLayout layout;
  // If the file's rows are compressed, `layout` has none, and this describes them once decoded.
  std::optional<CacheLayout> decoded_layout;
  SessionInfo info;  // the format, and what the file itself tells of its origin and identity
  std::optional<LlamaState> llama;
  std::vector<Token> tokens;
  bool is_batch = false;
  std::string warning;  // for the user, after the file's name; empty if all was understood

  // Describes a file as plain bytes. `why` follows the file's name in the warning.
  static Import opaque(const Source& file, std::string_view why);

  // Returns the number of positions that the rows reach, if there are any rows.
  std::optional<uint32_t> positions() const;
  // Gives tokens to a file that has none. Throws, naming `owner`, unless they can be its tokens.
  void give_tokens(std::vector<Token> given, std::string_view owner);

  // Has a slot stored under a list with the keys of its media (llama/media.h).
  void list_as(std::vector<Token> keyed) {
    tokens = std::move(keyed);
    layout.sections.front() =
        token_section(layout.size_bytes, static_cast<uint32_t>(tokens.size()));
  }
  PackResult pack(const Source& file, SessionWriter& writer, bool replace,
                  Surprisals surprisals = {}) const {
    return writer.pack(file, layout, info, replace, std::move(surprisals), tokens);
  }
};

}  // namespace kvtrie
