#pragma once

#include <sys/types.h>

#include <optional>

#include "tools/serve/counters.h"
#include "tools/serve/turns.h"

namespace kvtrie {

// Runs llama-server as a child, which Ctrl-C does not reach and which never outlives the thread
// that made this. Only that thread may call it.
class Supervisor {
 public:
  // The first word is the program. Throws if it is not found.
  Supervisor(std::vector<std::string> command, Counters& counters);
  ~Supervisor();
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // The one on the PATH, or else the one that kvtrie was built beside.
  static std::string default_program();
  static int free_port();

  // How it ended, if it has since the last call.
  std::optional<std::string> reap();
  // Starts it again if it has ended, the later the more often it does.
  void keep_running();

 private:
  void start();

  std::vector<std::string> command_;
  Counters& counters_;
  pid_t child_ = 0;
  Clock::time_point started_;
  Clock::duration delay_{};
  Clock::time_point next_start_;
};

}  // namespace kvtrie
