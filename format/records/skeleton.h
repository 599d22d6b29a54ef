#pragma once

#include <span>

#include "format/hash/digest.h"
#include "format/os/file.h"
#include "format/records/cache_layout.h"

namespace kvtrie {

// A skeleton is a file's gaps as they are, and then its tables as runs (spec, "Skeletons"). A list
// of cells in order then costs a few bytes however long it is. Both functions return the terms of
// the session's digest for the bytes that they handle.

Digest pack_skeleton(const Source& file, const CacheLayout& layout, std::span<const Token> tokens,
                     Bytes& skeleton);

Digest unpack_skeleton(ByteView skeleton, const CacheLayout& layout, std::span<const Token> tokens,
                       Sink& file);

// Gives the digest that unpack_skeleton would, for one session after another. A table's hash is
// seeded with its offset, so every session's must be hashed whole. But the records that it has in
// common with the last session's are not made again, which is most of the work.
class SkeletonHasher {
 public:
  // The first `unchanged_tokens` of the tokens are those of the last call.
  Digest digest_of(ByteView skeleton, const CacheLayout& layout, std::span<const Token> tokens,
                   size_t unchanged_tokens);

 private:
  struct Expansion {
    Table table;
    std::vector<uint32_t> runs;  // Each is a length, and then a step for each word.
    Bytes records;
    uint32_t in_order = 0;  // Each of this many first records has its own number as its position.
  };

  static void expand(ByteReader& in, const Table& table, std::span<const Token> tokens,
                     size_t unchanged_tokens, Expansion& last);

  std::vector<Expansion> tables_;
};

}  // namespace kvtrie
