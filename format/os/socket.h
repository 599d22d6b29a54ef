#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace kvtrie {

// The few calls on sockets that the HTTP library leaves to its user.

// This is wide enough for the socket handle of any system.
using SocketHandle = intptr_t;

// Returns a TCP port of 127.0.0.1 that is free at this moment, or nothing if there is none.
std::optional<int> free_loopback_port();

// Lets the socket bind a port that a closed server has just left, but not one that is in use.
void allow_address_reuse(SocketHandle socket);

// Returns why a socket has just failed to bind that address. Call it before anything sets errno.
std::errc bind_failure(const std::string& host, int port);
// Makes a connection to this machine fail at once if nothing listens.
void prepare_to_connect(SocketHandle socket);
// Accepts a connection that no child inherits, or returns -1 and sets errno. That is EINTR if the
// client has left meanwhile, which is no fault of the listener.
SocketHandle accept_connection(SocketHandle listener);
// Ends the connection, and any call that is blocked on it.
void break_connection(SocketHandle socket);

// Sends a short message without waiting, and tells the peer that no more will come.
void send_last_message(SocketHandle socket, std::string_view message);
// Discards what the peer sends until it closes or the deadline passes, and then closes the socket.
// Closing at once would reset the connection, and the peer might never read that message.
void drain_and_close(SocketHandle socket, std::chrono::steady_clock::time_point deadline);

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
