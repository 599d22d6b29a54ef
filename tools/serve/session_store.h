#pragma once

#include <set>

#include "format/session/session_writer.h"
#include "tools/formats/import.h"
#include "tools/serve/counters.h"
#include "tools/serve/llama/server_traits.h"

namespace kvtrie {

struct StoreOptions {
  std::filesystem::path path;
  CodingOptions coding;
  std::map<std::string, std::string> labels;
  std::optional<Origin> trust;
  uint64_t max_bytes = UINT64_MAX;  // for the archive, a slot file and a compacted copy together
};

struct Match {
  std::unique_ptr<Archive> archive;
  StoredState stored;
  uint32_t tokens = 0;
};

// The archive as the proxy uses it. It is opened anew for each job, so that other commands can work
// on it meanwhile. One thread at a time may use it.
class SessionStore {
 public:
  SessionStore(StoreOptions options, Runtime& runtime, Counters& counters)
      : options_(std::move(options)), runtime_(runtime), counters_(counters) {}

  // The session that supplies the most of the tokens to this server, if that is at least `least`.
  std::optional<Match> find(const ServerTraits& server, std::span<const Token> tokens,
                            uint32_t least);
  // `find` passes over it until it is saved again, or `reconsider` is called.
  void reject(const std::string& name) { rejected_.insert(name); }
  void reconsider() { rejected_.clear(); }
  // It is recorded with the next save.
  void note_use(const std::string& name);

  // Throws if another writer still has it after so long.
  std::unique_ptr<ArchiveWriter> open(std::chrono::milliseconds patience) const;
  // Commits the slot file, and returns the session's name. If the size limit is in the way, the
  // writer says so.
  std::string add(ArchiveWriter& archive, const Source& file, Import import,
                  const ModelIdentity& model);

  bool is_bounded() const { return options_.max_bytes != UINT64_MAX; }
  bool has_room(const Archive& archive, uint64_t file_bytes) const;
  // Whether a save will soon have to wait for `shrink`.
  bool is_nearly_full() const;
  // Evicts and compacts, to leave room for such a slot file and for growth. Each `round` keeps
  // less. Throws if that would gain nothing. The writer is closed.
  void shrink(std::unique_ptr<ArchiveWriter> archive, uint64_t file_bytes, int round);

 private:
  uint64_t share(double part) const {
    return static_cast<uint64_t>(static_cast<double>(options_.max_bytes) * part);
  }
  uint64_t beside(uint64_t bytes) const {
    return options_.max_bytes - std::min(bytes, options_.max_bytes);
  }
  bool trusts(const SessionInfo& info) const;

  StoreOptions options_;
  Runtime& runtime_;
  Counters& counters_;
  std::set<std::string> rejected_;
  std::map<std::string, Use> uses_;
};

}  // namespace kvtrie
