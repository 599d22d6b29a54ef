#pragma once

// Walking the trie from the root costs an edge and a segment for each earlier turn of a
// conversation. So an append takes over the path of the turn before it, which the token index
// proposes. That turn's digest proves that the rows are equal: it is a sum with a term for each
// row, and must come out the same with the new file's rows in place of the shared ones.
//
// The proof is about what was packed, and not about what is on the disk now. Only the last
// kCheckedPieces pieces are checked for damage, so the new session may share damage further up with
// the turn before it. So this is done only where the turns are tiny, and walking them would cost
// far more than hashing the file. The full walk, which heals, is also taken for a short path, for a
// file that adds no tokens, whenever a check fails, and once in every kFullWalkRows rows.

#include "format/session/token_index.h"
#include "format/trie/section_source.h"

namespace kvtrie {

// Checking this many pieces costs less than the commit that follows.
constexpr size_t kCheckedPieces = 32;

// A file with tokens that is about to be stored exactly.
struct NewTurn {
  const Source& file;
  const CacheLayout& layout;
  std::span<const Token> tokens;
};

// Returns for each section the path from which its walk goes on. It is empty for a full walk.
std::vector<SectionPath> take_over_paths(Archive& archive, Runtime& runtime, SessionReader& reader,
                                         const NewTurn& turn,
                                         std::span<const Neighbour> neighbours);

}  // namespace kvtrie
