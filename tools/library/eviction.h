#pragma once

#include <set>
#include <string>
#include <vector>

#include "format/compact/footprint.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

struct Eviction {
  std::string name;
  bool superseded = false;       // a later turn of the same conversation is stored
  uint64_t freed_bytes = 0;      // what only it held when its turn came
  uint64_t remaining_bytes = 0;  // the archive's size without it and those before it
};

// Every session that is not pinned, in the order in which they should go. Superseded turns come
// first. Then comes the session worth least for each byte that only it holds, where
//
//   worth = tokens * (1 + times resumed) / (1 + days since it was stored or resumed).
//
// A shared prefix is counted against no session while two hold it, so it stays to the last.
std::vector<Eviction> eviction_order(Archive& archive, Runtime& runtime, const Footprint& footprint,
                                     const std::set<std::string>& pinned, int64_t now_s);

}  // namespace kvtrie
