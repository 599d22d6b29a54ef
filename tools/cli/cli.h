#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "format/os/file.h"

namespace kvtrie {

class OutputStream;

// All that a command touches. Tests pass their own, and run commands in process.
struct Environment {
  FileSystem& files;
  std::function<void(std::string_view)> out;  // throws if it cannot write
  std::function<void(std::string_view)> err;
  bool out_is_terminal = false;
  bool err_is_terminal = false;
  const std::atomic<bool>* interrupted = nullptr;
  // The stream that `out` writes to, if there is one. It has quicker ways to send a large file.
  OutputStream* out_stream = nullptr;
};

// Runs a command line, without the program's name, and returns the exit status.
int run_cli(const std::vector<std::string>& arguments, const Environment& environment);

}  // namespace kvtrie
