#pragma once

#include "format/archive_writer.h"
#include "format/workers.h"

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

struct InsertedSection {
  std::vector<Span> spans;
  uint32_t shared_rows = 0;
  Digest digest;  // its terms of the session's digest
};

// Walks the trie along the section's rows, shares those whose bytes are there, and stores the rest.
InsertedSection insert_section(ArchiveWriter& archive, Workers& workers, const Source& file,
                               const CacheLayout& layout, size_t section);

}  // namespace kvtrie
