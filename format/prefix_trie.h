#pragma once

#include <functional>

#include "format/profile_store.h"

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

// What the trie needs to know of a section, beyond its rows.
struct SectionPlan {
  size_t index = 0;  // in its layout
  const CodingOptions& options;
  const ModelIdentity& identity;
  // The stored rows of the same tokens, in order, with `row` counted in the new section. They are
  // worth finding only if they reach that position.
  std::function<std::vector<Piece>(uint32_t least_position)> near_pieces;
};

struct InsertedSection {
  std::vector<Span> spans;
  uint32_t shared_rows = 0;
  Digest digest;  // its terms of the session's digest
};

// Walks the trie along the section's rows, shares those whose bytes are there, and stores the rest.
InsertedSection insert_section(ArchiveWriter& archive, Workers& workers, const Source& file,
                               const Section& section, const SectionPlan& plan);

}  // namespace kvtrie
