#pragma once

#include <vector>

#include "format/container/archive.h"
#include "format/trie/forest.h"

namespace kvtrie {

enum class Content : uint8_t {
  kRows,
  kTokens,
  kStates,
  kOpaque,
  kProfiles,
  kRecords,
  kLossyRows,
  kRefinements,
  kModelledRows,
  kNotes
};
constexpr size_t kContentKinds = 10;

// A footprint tells which sessions hold which bytes of an archive. A share is a run of rows, a
// chunk or a profile, all of which the same sessions use. Sizes are what a compacted archive would
// spend, to within a few percent.
//
// Whoever holds a share also holds those that it needs, as a near-copy needs its base. A path from
// the root is a share of no size, which needs its last run and the path before that. So a session
// names only a few shares, however long it is. ownership.h tells who holds each in the end.
struct Footprint {
  struct Share {
    uint64_t size_bytes = 0;  // This is 0 if no session holds it.
    Content content = Content::kRows;
    uint32_t rows = 0;
    uint64_t depth = 0;  // A run ends this many rows below the root.
    std::vector<uint32_t> needs;
    Digest id;  // This is that of its segment, chunk or profile. A path has none.
  };
  struct Holder {
    SessionInfo info;
    uint64_t record_bytes = 0;
    uint64_t stored_bytes = 0;  // This counts its record and all that it holds, except profiles.
    std::vector<uint32_t> shares;
    // Its tokens end with the first of these runs. Its first rows that reach back to the start end
    // with the second, or else its tokens do. Each is the root if there is nothing of the kind.
    Forest::Node last_tokens = Forest::kRoot;
    Forest::Node last_rows = Forest::kRoot;
    uint32_t cached_tokens = 0;  // A token list may be longer than its cache.
    // The first hash is equal for caches of the same types and widths. The second is equal if they
    // also have the same kinds of state, and their windows have both moved on or both not.
    Digest shape_key;
    Digest layout_key;
    bool has_surprisals = false;
  };

  Forest runs;  // A run's number here is that of its share.
  std::vector<Share> shares;
  std::vector<Holder> sessions;
  std::vector<std::string> unreadable;  // These sessions' records are damaged.
  uint64_t note_bytes = 0;              // No session holds these.

  std::array<uint64_t, kContentKinds> bytes_by_content() const;
  uint64_t size_bytes() const;

  struct SessionBytes {
    uint64_t stored = 0;  // All that the session needs, whether or not it is shared.
    uint64_t own = 0;     // What removing it, and no other, would free.
  };
  // Returns the bytes of each of `sessions`, in that order. Profiles count for none of them.
  std::vector<SessionBytes> bytes_by_session() const;
};

// A compaction cuts unused rows out of a segment. Freeing in place keeps it whole while any is
// used.
enum class Granularity : uint8_t { kRows, kSegments };

Footprint measure_footprint(Archive& archive, std::span<const SessionEntry> sessions,
                            Granularity granularity = Granularity::kRows);

}  // namespace kvtrie
