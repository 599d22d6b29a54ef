#pragma once

// A session's origin says how far its rows can be trusted to be those of its tokens. A file does
// not record that, so a doubtful cache that is unpacked and packed again would pass for a plain
// import. These rules see to it that packing only ever makes an origin more doubtful.

#include "format/session/token_index.h"

namespace kvtrie {

// Returns the origin of a stored session whose bytes are packed again. A plain import says nothing
// new about them.
inline Origin origin_packed_again(Origin stored, Origin given) {
  return given == Origin::kImported ? stored : std::max(stored, given);
}

// A session whose rows are in the trie, and whose record is not stored yet.
struct IncomingSession {
  const Session& session;
  const Source& file;
  std::span<const Token> tokens;
  std::span<const uint32_t> shared_rows;  // For each section, these rows were there already.
  const Session* replaced = nullptr;
};

// Returns the doubt that the session takes from stored ones, if any. It takes the origin of a
// doubtful session all of whose rows it has. It is also `continued` if it has rows that only such
// sessions have, or the decoded rows of a lossy one.
std::optional<Origin> inherited_doubt(Archive& archive, Runtime& runtime, TokenIndex& index,
                                      const IncomingSession& fresh);

}  // namespace kvtrie
