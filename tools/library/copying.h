#pragma once

#include "format/session/verify.h"

namespace kvtrie {

// What copying or repairing did.
struct CopyReport {
  std::vector<SessionInfo> sessions;  // These are all in the target now.
  size_t were_present = 0;            // This counts those that were there before.
  std::vector<DamagedSession> lost;   // Only a repair leaves sessions out.
  uint64_t archive_bytes = 0;         // This is the target's size.
  uint64_t bytes_added = 0;
};

}  // namespace kvtrie
