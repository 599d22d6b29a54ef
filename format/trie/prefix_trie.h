#pragma once

// The trie holds each run of equal rows once, so that sessions with a common prefix share it. The
// codecs in format/codecs store and read rows through it. Its nodes are **segments** of up to 512
// rows, which are named by the hash of their records. A child may leave its parent after any row. A
// section of a session is a few **spans** along the trie's paths, and a **piece** is the part of a
// span that lies in one segment.
//
// The index's table of edges leads from a place to the child whose first row has a given hash, its
// **lead**. A sliding window that has moved on finds its rows through the table of **anchors**.
//
//   prefix_trie.h     walks along a file's rows (section_source.h), and shares those that it finds;
//   segment_writer.h  cuts the rest into segments, and chooses what each is coded against;
//   segment_coder.h   codes a segment's **bands**, each of which is a block of some of its planes;
//   block_store.h     stores and loads blocks by content, and profile_store.h profiles;
//   section_path.h    follows one session's spans, and span_tree.h those of many.
//
// Bytes decide what is shared, and never tokens: leads and anchors only propose candidates. A
// near-copy's **base**, the segment that it is coded against, never has a base itself. Every new
// exact block is decoded and compared before it is written.

#include <functional>

#include "format/trie/profile_store.h"
#include "format/trie/section_path.h"
#include "format/trie/section_source.h"

namespace kvtrie {

// A plan is what the trie needs to know of a section, beyond its rows.
struct SectionPlan {
  size_t index = 0;  // in its layout
  const CodingOptions& options;
  const ModelIdentity& identity;
  // Returns the stored rows of the same tokens, in order, with `row` counted in the new section.
  // They are worth finding only if they reach `least_position`. Without this function, no row is a
  // near-copy.
  std::function<std::vector<Piece>(uint32_t least_position)> near_pieces;
  // The `model` codec gives a forecaster whose earlier rows are the section's, and their tokens.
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
