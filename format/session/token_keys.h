#pragma once

// These are the keys of the table of tokens (spec, "The table of tokens").

#include "format/container/index_node.h"
#include "format/records/session.h"

namespace kvtrie {

// A node's entries share the high half of their keys. Sessions that end there come first, and then
// edges.
constexpr uint64_t kFirstEdge = uint64_t{1} << 63;

inline IndexKey token_key(uint64_t node, uint64_t entry) {
  return {IndexTable::kTokens, {.low = entry, .high = node}};
}
inline uint64_t edge_entry(Token token) { return kFirstEdge | static_cast<uint32_t>(token); }
inline uint64_t session_entry(const SessionInfo& info) { return session_key(info.name).low >> 1; }

// Returns the hash of the node that follows the one with `hash` by this token.
inline uint64_t hash_after(uint64_t hash, Token token) {
  return checksum_of(bytes_of(std::span(&token, 1)), hash);
}

}  // namespace kvtrie
