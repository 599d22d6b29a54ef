#pragma once

#include "format/trie/prefix_trie.h"

namespace kvtrie {

// As insert_exact, for all of a section's rows. It shares a lossy segment if the rows are those
// that it was made from, or those that it or its refinements decode to, so that no row is quantised
// twice. Returns whether any were of the second kind.
bool insert_lossy(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
                  const SectionPlan& plan, const LossyChoice& choice, SectionPath& path);

}  // namespace kvtrie
