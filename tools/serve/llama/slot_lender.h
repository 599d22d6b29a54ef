#pragma once

#include <condition_variable>

#include "tools/engine/server/llama_client.h"
#include "tools/engine/server/server_access.h"
#include "tools/serve/scheduler/messages.h"

namespace kvtrie {

// The lender is where a move that lends a slot meets the trainer's thread, which works in it one
// step at a time.
class SlotLender {
 public:
  // The backend calls this. It returns once no step is running, and either `should_end` is true or
  // the slot has been left unused for a while. `signature` tells which server it is.
  void lend(const LlamaClient& client, uint32_t slot, const std::string& signature,
            const Abandoned& should_end);

  // The trainer calls this, which waits for a slot and takes the step. Meanwhile it calls `ask`
  // regularly, which may throw. Throws if the slot is not one of the server with that signature.
  void take_step(const std::string& signature, const std::function<void(const HeldSlot&)>& step,
                 const std::function<void()>& ask);

 private:
  struct Loan {
    HeldSlot slot;
    const std::string& signature;
    const Abandoned& should_end;
    Clock::time_point used_at;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Loan> loan_;
  bool is_in_step_ = false;
};

}  // namespace kvtrie
