#pragma once

#include <unordered_map>

#include "format/runtime/runtime.h"
#include "format/trie/section_path.h"

namespace kvtrie {

// Reads the token lists that sessions keep in the trie. Each segment is decoded once, and a list
// costs only the pieces in which it differs from the one that was read before it.
class TokenCache {
 public:
  TokenCache(Archive& archive, Runtime& runtime) : archive_(archive), runtime_(runtime) {}

  // Returns the session's tokens, which are valid until the next call.
  std::span<const Token> read(const Session& session);
  // Returns how many first tokens the last two results of `read` are known to have in common.
  size_t unchanged() const { return unchanged_; }
  // Returns the tokens from `first` on, and reads no earlier piece.
  std::vector<Token> read_from(const Session& session, uint32_t first);

 private:
  struct Decoded {
    TriePlace parent;
    std::vector<Token> tokens;
    size_t step = 0;  // This is its place in `path_`, if it is there.
  };
  // A segment's tokens begin at `start` in the list.
  struct Step {
    Decoded* segment;
    uint32_t start;
  };

  Decoded& decode(Digest id);
  void make_room();
  bool follow(const Span& span);

  Archive& archive_;
  Runtime& runtime_;
  std::unordered_map<Digest, Decoded, DigestHash> segments_;
  size_t cached_tokens_ = 0;
  std::vector<Step> path_;
  std::vector<Token> list_;
  size_t unchanged_ = 0;
};

}  // namespace kvtrie
