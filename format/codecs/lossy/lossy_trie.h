#pragma once

// This file shares lossy segments between sessions. An exact segment is shared when its bytes equal
// a file's rows. A lossy one equals no original, so it stands for two kinds of rows:  those that it
// was made from, which it knows by a hash for every 16 positions, provided that it was coded at
// least as finely as is asked now; those that it decodes to, which come back when a restored
// session is continued and saved. They must not be quantised a second time, and they make the new
// session `continued`.  The table of edges lists a segment under a key of each kind. Its rows are
// coded without regard to how recent they are, so it serves sessions of every length. A model reads
// the last rows of a context most closely, so each session lays refinements over its own last rows:
// small segments that code what their base lost. The walk follows the bases, and the refinements
// are laid over the path at the end. Sinks, and rows that the basis was not made for, are exact
// segments on the same path.

#include "format/trie/prefix_trie.h"

namespace kvtrie {

// Stores all of a section's rows lossily, and extends the empty `path` along them. Returns whether
// any of them were the decoded rows of a stored segment.
bool insert_lossy(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
                  const SectionPlan& plan, const LossyChoice& choice, SectionPath& path);

}  // namespace kvtrie
