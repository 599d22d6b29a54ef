#pragma once

#include "tools/engine/server/server_process.h"
#include "tools/serve/counters.h"
#include "tools/serve/scheduler/messages.h"

namespace kvtrie {

struct ServerCommand {
  std::vector<std::string> command;  // The first word is the program's path.
  bool may_download = false;
  // The proxy stands in for the server's program. So the server has its log, and its end is the
  // proxy's.
  bool stands_in = false;
};

// Runs llama-server, and restarts it when it ends. Only the thread that made the supervisor may
// call it.
class Supervisor {
 public:
  // Starts the server.
  Supervisor(ServerCommand launch, Counters& counters);

  void wait_until_ready(const HttpAddress& address, const Abandoned& is_stopping) {
    child_->wait_until_ready(address, is_stopping, launch_.may_download);
  }

  // Restarts the server if it has ended, with exponential backoff. Call this regularly.
  void keep_running();

  // Ends the server, which alone clears its memory, and starts another.
  void restart();

  // Returns the server's status if it has ended.
  std::optional<int> exit_status() { return child_ ? child_->exit_status() : std::nullopt; }

 private:
  void start();

  ServerCommand launch_;
  Counters& counters_;
  std::optional<ServerProcess> child_;
  Clock::time_point started_;
  Clock::duration delay_{};
  Clock::time_point next_start_;
};

}  // namespace kvtrie
