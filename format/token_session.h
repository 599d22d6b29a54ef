#pragma once

#include "format/archive_writer.h"
#include "format/workers.h"

namespace kvtrie {

// The `tokens` codec, whose sessions keep nothing else of their caches.

// Whether an engine could compute the layout's cache from these tokens. An image is no token.
bool can_be_tokens(const SessionInfo& info, const CacheLayout& layout,
                   std::span<const Token> tokens);

inline Digest tokens_digest(std::span<const Token> tokens) { return digest_of(bytes_of(tokens)); }

// Stores the tokens, and makes the session one of `codec` that has only those. Returns how many
// were there already.
uint32_t reduce_to_tokens(ArchiveWriter& archive, Workers& workers, Codec codec,
                          std::span<const Token> tokens, Session& session);

std::vector<Token> read_coded_tokens(Workers& workers, const Session& session);

}  // namespace kvtrie
