#pragma once

#include <set>

#include "tools/serve/llama/server_traits.h"
#include "tools/serve/store/store_options.h"

namespace kvtrie {

// Reads the archive for restores. The file is closed between jobs, so that its space can be freed.
// Any thread may use this.
class SessionFinder {
 public:
  SessionFinder(const StoreOptions& options, Counters& counters);

  // Returns the session that supplies the most of the tokens to this server, if that is at least
  // `least`. This never waits for a session that is being read.
  std::optional<Offer> find(const ServerTraits& server, std::span<const Token> tokens,
                            uint32_t least, KeyTag client);
  // Gives `work` the session, or returns false if the archive does not have it any more.
  bool read(const ServerTraits& server, const std::string& name, const Abandoned& is_abandoned,
            const std::function<void(SessionReader&, const StoredState&)>& work);
  // Returns how many of a session's first `wanted` tokens that server can be given.
  static uint32_t restorable(const StoredState& stored, uint32_t wanted,
                             const ServerTraits& server);
  // Returns whether an earlier proxy's server of that signature may hold what is not to be stored.
  bool is_tainted(uint64_t signature);

  const TrustPolicy& trust() const { return trust_; }

  // Returns whether the sessions that the proxy saves may be restored.
  bool trusts_own_sessions() const { return trust_.most_doubtful >= Origin::kImported; }

  // `find` passes over a rejected session until it is accepted again, or all are. `reject` returns
  // false if it was rejected already.
  bool reject(const std::string& name);
  void accept(const std::string& name);
  void accept_all();

 private:
  struct Reader {
    Reader(const StoreOptions& options, size_t threads, Counters& counters)
        : runtime(threads),
          repository(options.path, runtime, options.repository_options(counters)) {}

    std::mutex mutex;
    Runtime runtime;
    Repository repository;
  };

  bool is_rejected(const std::string& name);

  TrustPolicy trust_;
  Reader searcher_;
  Reader decoder_;
  std::mutex rejected_mutex_;
  std::set<std::string> rejected_;
};

}  // namespace kvtrie
