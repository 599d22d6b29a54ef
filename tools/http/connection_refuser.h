#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "format/os/socket.h"

namespace kvtrie {

// Turns connections away with a fixed reply. Its one thread is started in advance, so it also works
// when the system has none to spare.
class ConnectionRefuser {
 public:
  explicit ConnectionRefuser(std::string reply);

  // Sends the reply at once, and sees to it that the socket is closed.
  void turn_away(SocketHandle socket);

 private:
  void close_all(const std::stop_token& stop);

  std::string reply_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::pair<SocketHandle, std::chrono::steady_clock::time_point>> closing_;
  std::jthread thread_;
};

}  // namespace kvtrie
