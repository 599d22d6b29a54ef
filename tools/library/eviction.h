#pragma once

// Eviction chooses the sessions to give up when an archive must shrink. It weighs the prefill that
// would really be lost (prefix_supply.h) against the bytes that would really be freed
// (format/compact/ownership.h). Both change as other sessions go.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "format/compact/footprint.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// Returns the uses of a session that stands for both.
inline Use merged_use(Use a, Use b) {
  return {.count = std::max(a.count, b.count), .last_s = std::max(a.last_s, b.last_s)};
}

struct Eviction {
  std::string name;
  bool superseded = false;       // Another session could supply all its tokens when its turn came.
  uint64_t freed_bytes = 0;      // Only it held these by then.
  uint64_t remaining_bytes = 0;  // This is the archive's size without it and those before it.
  // A superseded session's uses go to this one, which will serve its requests.
  std::string successor;
};

struct EvictionSetting {
  std::set<std::string> pinned;
  int64_t now_s = 0;
  // While clients are being served, any session of the last five minutes may be about to go on.
  // Those go last, the least recent first, and one that has been resumed counts as more recent.
  bool is_serving = false;
};

// Returns every session that is not pinned, in the order in which they should go. Superseded ones
// come first, and conversations in use come last: those that have been resumed, and were stored or
// resumed in the last five minutes. Within each of the three groups, the session goes first that is
// worth least for each byte that only it holds, where
//
//   worth = tokens that no other session supplies * (1 + times resumed) / (1 + minutes idle).
//
// A shared prefix counts for no session while two hold it, so it stays to the last.
std::vector<Eviction> eviction_order(Archive& archive, Runtime& runtime, const Footprint& footprint,
                                     const EvictionSetting& setting);

// The uses of superseded sessions pass to their successors, along any chain of those. Returns the
// new use of each successor that gains one.
std::map<std::string, Use> inherited_uses(Archive& archive, std::span<const Eviction> evicted);

}  // namespace kvtrie
