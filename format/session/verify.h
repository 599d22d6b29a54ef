#pragma once

#include <string>
#include <vector>

#include "format/container/archive.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

struct DamagedSession {
  std::string name;
  std::string cause;
};

enum class VerifyDepth : uint8_t { kChecksums, kContent };

// Whether the session cannot be decoded, as its model is not at hand.
bool lacks_model(const Runtime& runtime, const SessionInfo& info);

// Throws, naming the model, unless the session's cache can be had with what is at hand.
void refuse_if_it_needs_model(const Runtime& runtime, const SessionInfo& info);

// Returns exactly those of the sessions that cannot be unpacked. Of one that lacks its model, only
// the checksums are checked. A block is read once, however many sessions share it (block_scan.h),
// and so is a path of the trie (trie_check.h).
std::vector<DamagedSession> find_damaged(Archive& archive, Runtime& runtime,
                                         std::span<const SessionEntry> sessions, VerifyDepth depth);

// Returns the sum of the sessions' sizes, for showing progress. Damaged ones count as nothing.
uint64_t source_bytes_of(Archive& archive, std::span<const SessionEntry> sessions);

}  // namespace kvtrie
