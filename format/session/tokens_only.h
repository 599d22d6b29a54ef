#pragma once

#include "format/container/archive_writer.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// A session whose codec keeps no rows has this as its digest.
inline Digest tokens_digest(std::span<const Token> tokens) { return digest_of(bytes_of(tokens)); }

// Stores the tokens, and makes the session one of `codec`, which keeps no rows. Returns how many of
// the tokens were in the archive already.
uint32_t reduce_to_tokens(ArchiveWriter& archive, Runtime& runtime, Codec codec,
                          std::span<const Token> tokens, Session& session);

}  // namespace kvtrie
