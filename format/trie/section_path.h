#pragma once

#include "format/container/archive.h"

namespace kvtrie {

// The rows of a section that lie in one segment.
struct Piece {
  Digest id;
  std::shared_ptr<const Segment> segment;
  uint32_t first = 0;  // in the segment
  uint32_t count = 0;
  uint32_t row = 0;  // in the section
};

// Follows spans up the trie, and returns their pieces in order.
std::vector<Piece> pieces_of(Archive& archive, std::span<const Span> spans);
// The fewest spans that have these pieces.
std::vector<Span> spans_of(std::span<const Piece> pieces);

// The way through the trie of a section that is being stored, so far.
struct SectionPath {
  std::vector<Span> spans;
  uint32_t rows = 0;
  uint32_t shared_rows = 0;
  size_t segments = 0;
  Digest digest;  // its terms of the session's digest

  TriePlace tip() const { return spans.empty() ? TriePlace() : spans.back().end; }
  // Adds so many rows to the last span, which then ends at `end`.
  void extend(TriePlace end, uint32_t count, const Archive& archive);
};

// Where an entry of the table of edges or of anchors leads.
std::optional<TriePlace> find_place(Archive& archive, IndexTable table, Digest key);

}  // namespace kvtrie
