#pragma once

#include "format/compact/recoding.h"
#include "tools/library/coding_spec.h"

namespace kvtrie {

// Tells which sessions a compaction is about to give another codec, and why others keep theirs. An
// archive may hold several models, so this throws only if none of those that were meant can change.
void announce_recoding(Archive& archive, std::span<const SessionEntry> sessions,
                       const Recoding& recoding, const CodingSpec& coding, bool dry_run,
                       Runtime& runtime, const Notices& notices);

}  // namespace kvtrie
