#pragma once

#include <mutex>
#include <set>

#include "tools/http/http.h"
#include "tools/library/served_sessions.h"

namespace kvtrie {

// Returns the tag of the API key that the server would take from the request. It is never 0.
KeyTag key_tag_of(const HttpRequest& request);

// Only the server can check a key. This remembers its verdicts, for the time when it is away. Any
// thread may use it.
class KnownKeys {
 public:
  void record(const HttpRequest& request, bool is_accepted);

  // Before any verdict there is nothing to tell, so then every request is accepted.
  bool would_accept(const HttpRequest& request);

 private:
  std::mutex mutex_;
  bool has_verdict_ = false;
  std::set<KeyTag> accepted_;
};

}  // namespace kvtrie
