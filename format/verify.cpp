#include "format/verify.h"

#include "format/session_reader.h"

namespace kvtrie {

std::vector<DamagedSession> find_damaged(Archive& archive, Workers& workers,
                                         std::span<const SessionEntry> sessions,
                                         VerifyDepth depth) {
  SessionReader reader(archive, workers);
  std::vector<DamagedSession> damaged;
  for (const SessionEntry& entry : sessions) {
    try {
      const Session session = archive.read_session(entry);
      if (depth == VerifyDepth::kContent) {
        reader.verify(session);
      } else {
        reader.verify_quickly(session);
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kCorrupt) throw;
      damaged.push_back({.name = entry.name, .cause = error.what()});
    }
  }
  return damaged;
}

uint64_t source_bytes_of(Archive& archive, std::span<const SessionEntry> sessions) {
  uint64_t total = 0;
  for (const SessionEntry& entry : sessions)
    survives_damage([&] { total += archive.read_info(entry).source_bytes; });
  return total;
}

}  // namespace kvtrie
