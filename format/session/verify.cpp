#include "format/session/verify.h"

#include "format/session/session_reader.h"

namespace kvtrie {

bool lacks_model(const Runtime& runtime, const SessionInfo& info) {
  return info.decodes_with_model() && !runtime.models.has_model(info.identity);
}

void refuse_if_it_needs_model(const Runtime& runtime, const SessionInfo& info) {
  if (info.decodes_with_model() || info.is_tokens_only()) runtime.models.require_model(info);
}

std::vector<DamagedSession> find_damaged(Archive& archive, Runtime& runtime,
                                         std::span<const SessionEntry> sessions,
                                         VerifyDepth depth) {
  SessionReader reader(archive, runtime);
  std::vector<DamagedSession> damaged;
  for (const SessionEntry& entry : sessions) {
    try {
      const Session session = archive.read_session(entry);
      if (depth == VerifyDepth::kContent && !lacks_model(runtime, session.info)) {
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
