#pragma once

#include "format/session/verify.h"

namespace kvtrie {

struct VerifyPolicy {
  // With no names, every session is checked, and the index too.
  std::vector<std::string> names;
  VerifyDepth depth = VerifyDepth::kContent;
  // The sessions are also compared with this original file, or with the files in this folder.
  std::optional<std::filesystem::path> against;
};

struct VerifyReport {
  std::vector<SessionInfo> sound;
  std::vector<DamagedSession> damaged;  // Or they differ from their originals.
  // Of these sound sessions only the checksums were checked, as their model is not at hand.
  std::vector<std::string> without_model;
  uint64_t source_bytes = 0;
  bool index_damaged = false;
  bool records_lost = false;

  size_t checked() const { return sound.size() + damaged.size(); }
  bool is_ok() const {
    return damaged.empty() && without_model.empty() && !index_damaged && !records_lost;
  }
  // Throws if the archive is damaged apart from its sessions, or if a session was not decoded.
  void require_complete(const std::filesystem::path& archive, const Runtime& runtime) const;
};

// Returns the file with which VerifyPolicy::against compares the session.
std::filesystem::path original_of(const std::filesystem::path& against, const std::string& name);

}  // namespace kvtrie
