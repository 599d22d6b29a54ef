#pragma once

#include <functional>

#include "format/container/archive.h"

namespace kvtrie {

// A piece is the rows of a section that lie in one segment.
struct Piece {
  Digest id;
  std::shared_ptr<const Segment> segment;
  uint32_t first = 0;  // This counts rows of the segment.
  uint32_t count = 0;
  uint32_t row = 0;  // This counts rows of the section.
};

// Visits a span's pieces from the last to the first, until `visit` returns false. The span ends
// before the row `end_row` of its section.
void walk_up(Archive& archive, const Span& span, uint32_t end_row,
             const std::function<bool(const Piece&)>& visit);
// Returns the spans' pieces in order, from the one that has `first_row` on. The records of earlier
// ones are not read.
std::vector<Piece> pieces_of(Archive& archive, std::span<const Span> spans, uint32_t first_row = 0);
// Returns the fewest spans that have these pieces.
std::vector<Span> spans_of(std::span<const Piece> pieces);

// Whatever follows spans reports bad ones in these words.
constexpr std::string_view kSpanTooLong = "a span is longer than its path in the trie";
constexpr std::string_view kSpanEndsOutside = "a span ends outside its segment";
[[noreturn]] void refuse_piece_count(const Archive& archive);

// Runs `work`, and returns the cause of any damage that it met, or else an empty string.
std::string damage_in(const std::function<void()>& work);

// An append may take over the path of the turn before it unread (session/previous_turn.h), but not
// when it passes a multiple of this many rows. That bounds how long damage goes unseen, and how
// many pieces go uncounted. It is a multiple of every segment grid, and a sixteenth of the limit on
// pieces.
constexpr uint32_t kFullWalkRows = 4096;

// This is the path through the trie, so far, of a section that is being stored.
struct SectionPath {
  std::vector<Span> spans;
  uint32_t rows = 0;
  uint32_t shared_rows = 0;
  size_t segments = 0;  // Those that were taken over unread are not counted.
  Digest digest;        // This sums its terms of the session's digest.

  TriePlace tip() const { return spans.empty() ? TriePlace() : spans.back().end; }
  // Adds `count` rows to the last span, which then ends at `end`.
  void extend(TriePlace end, uint32_t count, const Archive& archive);
  // Throws unless the limit on pieces leaves room for `pieces` more.
  void require_room(size_t pieces, const Archive& archive) const;
};

// Returns the place that an entry of the table of edges or of anchors leads to.
std::optional<TriePlace> find_place(Archive& archive, IndexTable table, Digest key);

}  // namespace kvtrie
