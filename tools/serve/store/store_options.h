#pragma once

// This folder is the archive as the proxy uses it:
//
//   session_finder  searches the archive for a prompt's prefix, and reads sessions, with no lock;
//   archivist       stores saved slots, on a thread of its own, and makes every other change too;
//   slot_thinner    leaves out and removes the states that no request will use, on that thread;
//   space_keeper    keeps the archive within the size limit, on the archivist's thread;
//   converter       makes exact sessions lossy, on that thread too;
//   miss_explainer  finds out afterwards why a request could not use what the archive has.
//
// A DiskBudget divides the size limit between the archive and the files of the SlotFolder, through
// which slots are saved and restored.
//
// A request waits only until the server has written a slot file. If that slot is wanted again
// before it is stored, it is restored from that very file. So a request waits for the archive's
// writer only if its slot file has no room until earlier ones are stored.

#include "tools/library/repository.h"
#include "tools/library/served_sessions.h"
#include "tools/serve/counters.h"

namespace kvtrie {

struct StoreOptions {
  std::filesystem::path path;
  CodingSpec coding;
  // The codec is lossy, but sessions become so only when the archive is full.
  bool is_lossy_when_full = false;
  Labels labels;
  std::optional<Origin> trust;
  uint64_t max_bytes = UINT64_MAX;  // This is for the archive, any copy of it, and the slot files.
  size_t threads = 1;
  std::shared_ptr<LoadedProfiles> profiles = std::make_shared<LoadedProfiles>();

  RepositoryOptions repository_options(Counters& counters) const {
    const auto log = [&counters](Severity severity, std::string_view text, Remedy remedy) {
      const std::string line = counters.explain(text, remedy);
      severity == Severity::kNote ? counters.note(line) : counters.warn(line);
    };
    return {.notices = Notices(log), .profiles = profiles};
  }
};

}  // namespace kvtrie
