#pragma once

#include "tools/serve/scheduler/slot_content.h"

namespace kvtrie {

// Picks out what a reply says about the server's work as its pieces pass, in any of the server's
// APIs.
class ReplyScanner {
 public:
  void scan(std::string_view piece);

  const ReplyCounts& counts() const { return counts_; }
  // Returns whether a stream's last event has passed, at which clients may hang up.
  bool has_ended() const { return has_last_event_ && carry_.ends_with("\n\n"); }

 private:
  ReplyCounts counts_;
  bool has_last_event_ = false;
  std::string carry_;  // This keeps a piece's end, as a field may go on in the next.
};

}  // namespace kvtrie
