#pragma once

#include <vector>

#include "format/container/archive.h"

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
  kModelledRows
};
constexpr size_t kContentKinds = 9;

// Which sessions hold which bytes of an archive. A share is a run of rows, a chunk or a profile,
// all of which the same sessions use. A near-copy holds its base too. Sizes are what a compacted
// archive would spend, to within a few percent.
struct Footprint {
  struct Share {
    uint64_t size_bytes = 0;
    Content content = Content::kRows;
    uint32_t rows = 0;
  };
  struct Holder {
    SessionInfo info;
    uint64_t record_bytes = 0;
    std::vector<uint32_t> shares;  // each once
    // In order, those of its first rows that reach back to the start, or else of its tokens.
    std::vector<uint32_t> path;
    bool has_surprisals = false;
  };

  std::vector<Share> shares;
  std::vector<Holder> sessions;
  std::vector<std::string> unreadable;  // names of sessions whose records are damaged

  std::array<uint64_t, kContentKinds> bytes_by_content() const;
  uint64_t size_bytes() const;

  struct SessionBytes {
    uint64_t stored = 0;  // All that the session needs, whether or not it is shared.
    uint64_t own = 0;     // What removing it, and no other, would free.
  };
  // Returns the bytes of each of `sessions`, in that order. Profiles count for none of them.
  std::vector<SessionBytes> bytes_by_session() const;
};

Footprint measure_footprint(Archive& archive, std::span<const SessionEntry> sessions);

}  // namespace kvtrie
