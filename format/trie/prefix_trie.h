#pragma once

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

// Walks the trie along the section's rows up to `end_row`, shares those whose bytes are there, and
// stores the rest.
void insert_exact(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
                  const SectionPlan& plan, uint32_t end_row, SectionPath& path);

}  // namespace kvtrie
