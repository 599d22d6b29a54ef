#pragma once

// A compaction frees space by writing the live sessions to a new archive.
// This folder has the means, and tools/library decides when to use them and what to keep.
//
//   footprint.h     says beforehand which sessions hold which bytes;
//   ownership.h     follows what each session holds alone, while others are given up;
//   live_records.h  finds the whole records that must stay, if space is freed in place instead;
//   rewrite_plan.h  decides which old rows go to which new segments;
//   recoding.h      handles the sessions that must be decoded and packed again;
//   rewrite.h       carries both plans out, into an empty archive;
//   graft.h         adds one archive's sessions to another that has its own.
//
// A rewrite only reads the old archive. It makes the new one in a single commit, and then decodes
// and checks every session there, so the caller can replace the old file once it returns. Segments
// may be cut and merged, which changes their ids. But a session that keeps its codec keeps its
// digest, and lossy rows are never quantised again.

#include "format/compact/recoding.h"

namespace kvtrie {

// Commits these sessions, and nothing else, to the empty archive `to`, and verifies them there.
// Whole blocks are copied as they are. Rows that no session uses are trimmed away, and short
// segments that follow one another are merged. A near-copy whose base is not kept is coded afresh,
// and with a recoding to the exact codec all exact rows are. Lossy rows keep their codes, whatever
// it says. Throws if one of the sessions is damaged.
void rewrite(Archive& from, std::span<const SessionEntry> sessions, ArchiveWriter& to,
             Runtime& runtime, const Recoding* recoding = nullptr);

// A session that shares a few rows of a segment keeps all of it from being freed in place. This
// stores the used rows of such segments anew, up to about `most_bytes`, and moves the sessions onto
// those. It returns false, having written nothing, if that would free too little. It belongs in a
// transaction.
bool trim_segments(ArchiveWriter& archive, Runtime& runtime, uint64_t most_bytes);

// This does the same for every segment that has a row which no session uses, whatever that costs.
void trim_all_segments(ArchiveWriter& archive, Runtime& runtime);

}  // namespace kvtrie
