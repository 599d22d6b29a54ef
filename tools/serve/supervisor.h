#pragma once

#include <optional>

#include "tools/engine/server/server_process.h"
#include "tools/serve/counters.h"
#include "tools/serve/scheduler/messages.h"

namespace kvtrie {

// Runs llama-server, and restarts it when it ends. Only the thread that made the supervisor may
// call it.
class Supervisor {
 public:
  // Starts the server. The command's first word is the program's path.
  Supervisor(std::vector<std::string> command, Counters& counters);

  void wait_until_ready(const HttpAddress& address, const Abandoned& is_stopping) {
    child_->wait_until_ready(address, is_stopping);
  }
  // Restarts the server if it has ended, with exponential backoff. Call this regularly.
  void keep_running();

 private:
  void start();

  std::vector<std::string> command_;
  Counters& counters_;
  std::optional<ServerProcess> child_;
  Clock::time_point started_;
  Clock::duration delay_{};
  Clock::time_point next_start_;
};

}  // namespace kvtrie
