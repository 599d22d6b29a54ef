#include "format/os/socket.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "format/os/descriptor.h"

namespace kvtrie {

std::optional<int> free_loopback_port() {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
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

void ConnectionBreaker::shut_down() { shutdown(static_cast<int>(copy_), SHUT_RDWR); }

}  // namespace kvtrie
