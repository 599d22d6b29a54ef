#pragma once

// Retention decides what an archive keeps. A compaction plans which sessions stay, in the order of
// eviction.h, writes those into a new file, verifies it, and puts it in the old one's place. Or it
// removes the others, and frees their records in place (freeing.cpp).

#include "tools/library/coding_spec.h"
#include "tools/library/eviction.h"

namespace kvtrie {

// What a compaction did, or in a plan, what it would do.
struct CompactionReport {
  std::vector<Eviction> evicted;
  // These sessions keep only their tokens, in place of being evicted.
  std::vector<std::string> reduced;
  size_t kept = 0;
  size_t pinned = 0;
  uint64_t bytes_before = 0;
  uint64_t bytes_after = 0;
  // This is the free space that the new file needs. It counts a new profile, but not what recoding
  // saves, so with `recodes` it is an upper bound.
  uint64_t estimated_bytes = 0;
  bool recodes = false;
};

struct RetentionPolicy {
  // Sessions are evicted until the archive is no larger than this.
  std::optional<uint64_t> max_bytes;
  // Otherwise the size is only aimed at, and pinned sessions may keep the archive above it.
  bool max_is_promised = true;
  // Neither the named sessions, nor any for which the function is true, are evicted.
  std::vector<std::string> pins;
  std::function<bool(const std::string& name)> is_pinned;
  // Otherwise a damaged session stops the compaction.
  bool evicts_damaged = false;

  // Space is freed in place, so nothing is copied or recoded, and only a new index needs room.
  bool in_place = false;
  // This changes the order of eviction, as EvictionSetting says.
  bool is_serving = false;

  // If this gives anything, rows are recoded by it: those of `names`, or else all. With
  // `max_bytes`, a codec that keeps no rows is for the sessions that would be evicted.
  CodingSpec coding;
  std::vector<std::string> names;

  // This sees the plan before anything is written. It may throw to stop the compaction.
  std::function<void(const CompactionReport&)> on_plan;

  std::set<std::string> pinned_among(Archive& archive,
                                     std::span<const SessionEntry> sessions) const;
};

// Returns the live sessions, once it is sure that freeing space would hide no loss.
std::vector<SessionEntry> sessions_to_retain(Archive& archive);

}  // namespace kvtrie
