#pragma once

#include <string>
#include <vector>

#include "format/compact/footprint.h"

namespace kvtrie {

// This is an edge of the trie as people think of it: a run of tokens between two branchings or
// saves.
struct TrieEdge {
  size_t parent = 0;   // the root, which has no tokens, is edge 0
  uint64_t start = 0;  // This many tokens come before it.
  uint64_t tokens = 0;
  uint64_t size_bytes = 0;
  std::vector<std::string> sessions;  // that end here
  std::vector<size_t> children;
  Content content = Content::kRows;  // the kind of its rows, unless all are exact
  // the surprisal of the tokens from the root to its end (the paper's d)
  std::optional<double> prefix_bits;

  uint64_t end() const { return start + tokens; }
};

// Returns the edges of the archive's trie. Parents come before their children.
std::vector<TrieEdge> trie_edges(Archive& archive, const Footprint& footprint);

uint64_t stored_tokens(const std::vector<TrieEdge>& edges);

// Returns the numbers of at most `most` edges, each followed by all that continue it.
std::vector<size_t> edges_in_order(const std::vector<TrieEdge>& edges, size_t most);

// Returns a drawing of at most `most_lines` lines, and one more that says what was left out.
std::string draw_trie(const std::vector<TrieEdge>& edges, size_t most_lines);

}  // namespace kvtrie
