#pragma once

#include <set>

#include "tools/library/repository.h"
#include "tools/serve/counters.h"
#include "tools/serve/llama/server_traits.h"

namespace kvtrie {

struct StoreOptions {
  std::filesystem::path path;
  CodingSpec coding;
  Labels labels;
  std::optional<Origin> trust;
  uint64_t max_bytes = UINT64_MAX;  // for the archive, a slot file and a compacted copy together
};

struct Match {
  std::shared_ptr<Archive> archive;
  StoredState stored;
  uint32_t tokens = 0;
};

// The repository as the proxy uses it: with the proxy's names for sessions, and its shares of the
// size limit. The file is closed between jobs, so that other commands can work on it meanwhile. One
// thread at a time may use this.
class SessionStore {
 public:
  SessionStore(StoreOptions options, Runtime& runtime, Counters& counters);

  // Returns the session that supplies the most of the tokens to this server, if that is at least
  // `least`.
  std::optional<Match> find(const ServerTraits& server, std::span<const Token> tokens,
                            uint32_t least);
  // `find` passes over a rejected session until it is saved again, or `reconsider` is called.
  void reject(const std::string& name) { rejected_.insert(name); }
  void reconsider() { rejected_.clear(); }
  // A use is recorded with the next save, or by `commit_uses`.
  void note_use(const std::string& name) { repository_.note_use(name); }
  void commit_uses();

  // Throws if another writer still has the archive after `patience`.
  std::shared_ptr<ArchiveWriter> open(std::chrono::milliseconds patience);
  // Commits the slot file, and returns the session's name. If the size limit is in the way, the
  // writer says so.
  std::string add(ArchiveWriter& archive, const Source& file, Import import,
                  const ServedModel& model);

  bool is_bounded() const { return options_.max_bytes != UINT64_MAX; }
  bool has_room(const Archive& archive, uint64_t file_bytes) const;
  // Whether a save will soon have to wait for `shrink`.
  bool is_nearly_full() const;
  // Evicts and compacts, to leave room for such a slot file and for growth. Each `round` keeps
  // less. Throws if that would gain nothing. The writer is closed.
  void shrink(std::shared_ptr<ArchiveWriter> archive, uint64_t file_bytes, int round);

 private:
  uint64_t share(double part) const {
    return static_cast<uint64_t>(static_cast<double>(options_.max_bytes) * part);
  }
  uint64_t beside(uint64_t bytes) const {
    return options_.max_bytes - std::min(bytes, options_.max_bytes);
  }

  StoreOptions options_;

  Counters& counters_;
  std::set<std::string> rejected_;
  Repository repository_;
};

}  // namespace kvtrie
