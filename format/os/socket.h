#pragma once

#include <cstdint>
#include <optional>

namespace kvtrie {

// The few calls on sockets that the HTTP library leaves to its user.

// This is wide enough for the socket handle of any system.
using SocketHandle = intptr_t;

// Returns a TCP port of 127.0.0.1 that is free at this moment, or nothing if there is none.
std::optional<int> free_loopback_port();

// Lets the socket bind a port that a closed server has just left, but not one that is in use.
void allow_address_reuse(SocketHandle socket);

// Lets one thread break a connection on which another is blocked. It keeps a handle of its own,
// because the number of the original may pass to another socket as soon as that is closed.
class ConnectionBreaker {
 public:
  ConnectionBreaker() = default;
  ~ConnectionBreaker();
  ConnectionBreaker(const ConnectionBreaker&) = delete;
  ConnectionBreaker& operator=(const ConnectionBreaker&) = delete;

  // Makes `socket` the one that `shut_down` breaks, in place of any earlier one.
  void attach(SocketHandle socket);
  void shut_down();

 private:
  SocketHandle copy_ = -1;
};

}  // namespace kvtrie
