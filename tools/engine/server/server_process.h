#pragma once

#include <optional>

#include "format/os/child_process.h"
#include "tools/http/http.h"

namespace kvtrie {

constexpr const char* kLoopback = "127.0.0.1";

// Returns the path of the program `given`, or else of the llama-server on the PATH, or else of the
// one that kvtrie was built beside. Throws if there is none.
std::string find_server(const std::optional<std::string>& given);
// Returns a free port of the loopback address. Throws if there is none.
int free_server_port();

// This is one run of llama-server as a child process. Ctrl-C does not reach it, so its slots can be
// saved first. It never outlives this object, or the thread that made it.
class ServerProcess {
 public:
  // The command's first word is the program's path. Unless `shows_log` is set, the server's log is
  // kept only to explain a failed start.
  ServerProcess(const std::vector<std::string>& command, bool shows_log);
  ~ServerProcess();
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;

  // Returns once the server has loaded its model. Throws if it ends first, or is not to be found at
  // that address.
  void wait_until_ready(const HttpAddress& address, const Abandoned& is_stopping);
  // Returns a sentence on how the server ended, or nothing while it runs.
  std::optional<std::string> end();

 private:
  std::string cause_in_log() const;

  std::string program_;
  std::unique_ptr<File> log_;
  ChildProcess child_;
};

}  // namespace kvtrie
