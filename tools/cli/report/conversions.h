#pragma once

#include "format/compact/recoding.h"
#include "tools/cli/flags/coding_flags.h"

namespace kvtrie {

// Before `compact` recodes the sessions: tells which change their codec, and why others do not. An
// archive may hold several models, so it throws only if none of those that were meant can.
void announce_conversions(Archive& archive, std::span<const SessionEntry> sessions,
                          const Recoding& recoding, const CodingFlags& coding, bool dry_run,
                          Context& context);

}  // namespace kvtrie
