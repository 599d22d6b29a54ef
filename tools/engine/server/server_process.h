#pragma once

#include <optional>

#include "format/os/child_process.h"
#include "tools/http/http.h"

namespace kvtrie {

constexpr const char* kLoopback = "127.0.0.1";

// Returns the path of the program `given`, or else of the llama-server on the PATH, or else of the
// one that kvtrie was built beside. Throws if there is none.
std::string find_server(const std::optional<std::string>& given);
// Returns whether the program is the one that kvtrie was built beside, which is made for the oldest
// CPUs.
bool is_bundled_server(const std::string& program);

// Returns a free port of the loopback address. Throws if there is none.
int free_server_port();

// This is one run of llama-server as a child process. Ctrl-C does not reach it, so its slots can be
// saved first. It never outlives this object, or the thread that made it.
class ServerProcess {
 public:
  enum class Log : uint8_t {
    kKept,      // It is kept only to explain a failed start.
    kShown,     // All of it goes to standard error.
    kPassedOn,  // The server writes to this process's two streams, as if it stood in its place.
  };

  // The command's first word is the program's path.
  ServerProcess(const std::vector<std::string>& command, Log log);
  ~ServerProcess();
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;

  // Returns once the server has loaded its model. Throws if it ends first, or is not to be found at
  // that address. A server that `may_download` its model may be silent for any time.
  void wait_until_ready(const HttpAddress& address, const Abandoned& is_stopping,
                        bool may_download = false);
  // Returns a sentence on how the server ended, or nothing while it runs.
  std::optional<std::string> end();
  // Returns the status that a shell would give for that end.
  std::optional<int> exit_status();

 private:
  std::string cause_in_log() const;

  std::string program_;
  std::unique_ptr<File> log_;
  ChildProcess child_;
};

}  // namespace kvtrie
