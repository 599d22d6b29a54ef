#pragma once

#include "tools/serve/store/archivist.h"
#include "tools/serve/store/session_finder.h"

namespace kvtrie {

// Once a request has ended, the explainer looks whether the archive had, or nearly had, much more
// of its prompt than was reused. It records each such miss, and logs each reason once. It works on
// a thread of its own, so no request waits for it.
class MissExplainer {
 public:
  struct Case {
    std::shared_ptr<const ServerTraits> server;
    std::shared_ptr<const SlotRequest> request;
    uint32_t reused_tokens = 0;
    int64_t arrived_ns = 0;
  };

  MissExplainer(const StoreOptions& options, TrustPolicy trust, Archivist& archivist,
                Counters& counters);
  MissExplainer(const MissExplainer&) = delete;
  MissExplainer& operator=(const MissExplainer&) = delete;

  // Any thread may call this, which does not wait.
  void consider(Case next);

  // Explains the cases that are waiting, and ends the thread.
  void finish() { thread_ = {}; }

 private:
  void run(const std::stop_token& stop);
  void explain(const Case& one);

  TrustPolicy trust_;
  Archivist& archivist_;
  Counters& counters_;
  Runtime runtime_{1};
  Repository repository_;
  std::vector<uint32_t> told_differences_;

  std::mutex mutex_;
  std::condition_variable_any woken_;
  std::deque<Case> waiting_;
  std::jthread thread_;
};

}  // namespace kvtrie
