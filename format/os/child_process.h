#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "format/os/file.h"

namespace kvtrie {

// Returns the path of the executable file `name`, or an empty string if there is none. A name
// without a folder is looked for on the PATH.
std::string find_program(const std::string& name);

// Returns the same, but passes over this very program, under whatever name it is found.
std::string find_other_program(const std::string& name);

// Runs the program `command[0]` in place of this one. It returns only by throwing.
[[noreturn]] void replace_process(const std::vector<std::string>& command);

// Runs the program `command[0]` to its end with `input` as its standard input, and returns its
// standard output, which is incomplete if it crashed. Its standard error is discarded. After the
// arguments of `command` it gets a path that opens each of `files`, which must have descriptors.
// Throws if it cannot be started.
std::string run_helper(std::vector<std::string> command, std::string_view input,
                       const std::vector<const Source*>& files);

struct ProcessEnd {
  bool by_signal = false;
  int code = 0;  // The number of the signal, or else the exit status.
};

// A program that runs beside this one. Ctrl-C does not reach it, and it has no input. It never
// outlives this object, or the thread that started it.
class ChildProcess {
 public:
  // `command[0]` is the program's path. Throws if no process can be created. A program that cannot
  // be executed ends with status 127. Its output goes to `log`, or else to standard error.
  // With `keeps_streams`, it has this process's standard output and standard error.
  explicit ChildProcess(const std::vector<std::string>& command, const Source* log = nullptr,
                        bool keeps_streams = false);
  // Kills the program if it still runs.
  ~ChildProcess();
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  // Returns how the program ended, or nothing while it runs. It does not wait.
  std::optional<ProcessEnd> poll();
  // Asks the program to end, and does not wait. Windows has no way to ask, so there it is killed.
  void request_stop();

 private:
  int64_t id_ = 0;
  [[maybe_unused]] int64_t job_ = 0;  // On Windows, this holds the program and its children.
  std::optional<ProcessEnd> end_;
};

}  // namespace kvtrie
