#pragma once

// The trie holds each run of equal rows once. Its nodes are segments, which are named by the hash
// of their records, and a section of a session is a few spans along its paths. Bytes decide what is
// shared, and never tokens. The table of edges leads from a place to the child whose first row has
// a given hash, its lead; a window that has moved on finds its rows through the table of anchors.

#include <functional>

#include "format/trie/profile_store.h"
#include "format/trie/section_path.h"
#include "format/trie/section_source.h"

namespace kvtrie {

// What the trie needs to know of a section, beyond its rows.
struct SectionPlan {
  size_t index = 0;  // in its layout
  const CodingOptions& options;
  const ModelIdentity& identity;
  // The stored rows of the same tokens, in order, with `row` counted in the new section. They are
  // worth finding only if they reach that position. Without this, no row is a near-copy.
  std::function<std::vector<Piece>(uint32_t least_position)> near_pieces;
  // For the `model` codec: a forecaster whose earlier rows are the section's, and their tokens.
  ModelForecaster* model = nullptr;
  std::span<const Token> tokens;
};

// Returns false if the segment's lead shows that its first row is not this row of the section.
bool may_begin_with(const Segment& segment, SectionSource& source, uint32_t row);

// Walks the trie from the end of `path` along the section's rows up to `end_row`, shares those
// whose bytes are there, and stores the rest. Damaged blocks of the segments that it shares are
// healed.
void insert_exact(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
                  const SectionPlan& plan, uint32_t end_row, SectionPath& path);

}  // namespace kvtrie
