#include "format/os/socket.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "format/os/posix/system_calls.h"

namespace kvtrie {

std::optional<int> free_loopback_port() {
  const Descriptor probe = create_socket();
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  auto* const any = reinterpret_cast<sockaddr*>(&address);
  if (!probe || bind(probe.get(), any, size) != 0 || getsockname(probe.get(), any, &size) != 0)
    return std::nullopt;
  return ntohs(address.sin_port);
}

void allow_address_reuse(SocketHandle socket) {
  const int on = 1;
  setsockopt(static_cast<int>(socket), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
}

std::errc bind_failure(const std::string& /*host*/, int /*port*/) {
  return static_cast<std::errc>(errno);
}

void prepare_to_connect(SocketHandle /*socket*/) {}

SocketHandle accept_connection(SocketHandle listener) {
  const int accepted = accept(static_cast<int>(listener), nullptr, nullptr);
  if (accepted >= 0) fcntl(accepted, F_SETFD, FD_CLOEXEC);
  if (accepted < 0 && errno == ECONNABORTED) errno = EINTR;
  return accepted;
}

void break_connection(SocketHandle socket) { shutdown(static_cast<int>(socket), SHUT_RDWR); }

void send_last_message(SocketHandle socket, std::string_view message) {
  send(static_cast<int>(socket), message.data(), message.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  shutdown(static_cast<int>(socket), SHUT_WR);
}

void drain_and_close(SocketHandle socket, std::chrono::steady_clock::time_point deadline) {
  const Descriptor owner(static_cast<int>(socket));
  pollfd wanted{.fd = owner.get(), .events = POLLIN};
  std::array<char, 1 << 14> discarded{};
  while (true) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    if (left.count() <= 0 || poll(&wanted, 1, static_cast<int>(left.count())) <= 0 ||
        recv(owner.get(), discarded.data(), discarded.size(), MSG_DONTWAIT) <= 0)
      return;
  }
}

ConnectionBreaker::~ConnectionBreaker() {
  if (copy_ >= 0) close(static_cast<int>(copy_));
}

void ConnectionBreaker::attach(SocketHandle socket) {
  if (copy_ >= 0) close(static_cast<int>(copy_));
  copy_ = fcntl(static_cast<int>(socket), F_DUPFD_CLOEXEC, 0);
}

void ConnectionBreaker::shut_down() { break_connection(copy_); }

}  // namespace kvtrie
