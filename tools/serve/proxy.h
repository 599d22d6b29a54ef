#pragma once

#include "tools/serve/slot_keeper.h"

namespace kvtrie {

// Answers a client with the server's own reply, having got a slot ready for it. Any thread may call
// it.
class Proxy {
 public:
  Proxy(HttpAddress upstream, SlotKeeper& keeper, Counters& counters)
      : upstream_(std::move(upstream)), keeper_(keeper), counters_(counters) {}

  HttpReply answer(HttpRequest request);

 private:
  class Passage;

  HttpReply answer_in_slot(HttpRequest request, std::string_view route);
  HttpReply metrics(const HttpRequest& request);

  HttpAddress upstream_;
  SlotKeeper& keeper_;
  Counters& counters_;
};

}  // namespace kvtrie
