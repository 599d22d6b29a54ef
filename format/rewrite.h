#pragma once

#include "format/archive_writer.h"
#include "format/workers.h"

namespace kvtrie {

// Commits these sessions, and nothing else, to the empty archive `to`, and verifies them there.
// Whole blocks are copied as they are. Rows that no session uses are trimmed away, and short
// segments that follow one another are merged. Throws if one of the sessions is damaged.
void rewrite(Archive& from, std::span<const SessionEntry> sessions, ArchiveWriter& to,
             Workers& workers);

}  // namespace kvtrie
