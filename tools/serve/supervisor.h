#pragma once

#include <optional>

#include "format/os/child_process.h"
#include "tools/serve/counters.h"
#include "tools/serve/http/http.h"
#include "tools/serve/scheduler/messages.h"

namespace kvtrie {

// Runs llama-server as a child process, and restarts it when it ends. Ctrl-C does not reach the
// child, so the slots can be saved first. The child never outlives the thread that made the
// supervisor, and only that thread may call it.
class Supervisor {
 public:
  // Starts the server. The command's first word is the program. Throws if that is not found.
  Supervisor(std::vector<std::string> command, Counters& counters);
  ~Supervisor();
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // Returns the llama-server on the PATH, or else the one that kvtrie was built beside.
  static std::string default_program();
  // Returns a free port of the loopback address. Throws if there is none.
  static int free_port();

  // Returns once the server has loaded its model. Throws if it ends first, or is not to be found at
  // that address.
  void wait_until_ready(const HttpAddress& address, const Abandoned& is_stopping);
  // Restarts the server if it has ended, with exponential backoff. Call this regularly.
  void keep_running();

 private:
  void start();
  // Returns a sentence on how the server ended, if it has ended since the last call.
  std::optional<std::string> reap();

  std::vector<std::string> command_;
  Counters& counters_;
  std::optional<ChildProcess> child_;
  Clock::time_point started_;
  Clock::duration delay_{};
  Clock::time_point next_start_;
};

}  // namespace kvtrie
