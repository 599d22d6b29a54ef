// Forgetting removes whole conversations, and then erases every byte of the file that no other
// session needs. That takes in the rows and tokens at the ends of shared segments, earlier versions
// of the index, and whatever was removed or evicted before.
#pragma once

#include "tools/library/conversations.h"

namespace kvtrie {

struct ForgetReport {
  Conversations forgotten;
  uint64_t bytes_before = 0;
  uint64_t bytes_after = 0;
  // These name the forgotten conversations' models of which a profile stays in the archive.
  std::set<std::string> profiled_models;
  // A server that kvtrie did not start has been used with this archive.
  bool has_upstreams = false;
};

}  // namespace kvtrie
