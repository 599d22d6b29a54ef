#pragma once

#include <string>
#include <vector>

#include "format/archive.h"
#include "format/workers.h"

namespace kvtrie {

struct DamagedSession {
  std::string name;
  std::string cause;
};

enum class VerifyDepth : uint8_t { kChecksums, kContent };

// Exactly those of the sessions that cannot be unpacked.
std::vector<DamagedSession> find_damaged(Archive& archive, Workers& workers,
                                         std::span<const SessionEntry> sessions, VerifyDepth depth);

// The sum of the sessions' sizes, for showing progress. Damaged ones count as nothing.
uint64_t source_bytes_of(Archive& archive, std::span<const SessionEntry> sessions);

}  // namespace kvtrie
