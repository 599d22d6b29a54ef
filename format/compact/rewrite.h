#pragma once

// An archive is only ever appended to, so space is freed by writing the live sessions to a new one.
// footprint.h says beforehand what that would keep, rewrite_plan.h decides which old rows go to
// which new segments, and recoding.h handles the sessions that must be decoded and packed again.

#include "format/compact/recoding.h"

namespace kvtrie {

// Commits these sessions, and nothing else, to the empty archive `to`, and verifies them there.
// Whole blocks are copied as they are. Rows that no session uses are trimmed away, and short
// segments that follow one another are merged. A near-copy whose base is not kept is coded afresh,
// and with a recoding to the exact codec all exact rows are. Lossy rows keep their codes, whatever
// it says. Throws if one of the sessions is damaged.
void rewrite(Archive& from, std::span<const SessionEntry> sessions, ArchiveWriter& to,
             Runtime& runtime, const Recoding* recoding = nullptr);

}  // namespace kvtrie
