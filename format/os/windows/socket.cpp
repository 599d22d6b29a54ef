#include "format/os/socket.h"

#include <winsock2.h>

// These need winsock2.h before them.
#include <mswsock.h>
#include <ws2tcpip.h>

#include <array>
#include <cerrno>

namespace kvtrie {
namespace {

SOCKET native(SocketHandle socket) { return static_cast<SOCKET>(socket); }

}  // namespace

// The HTTP library has started Winsock before `main`.
std::optional<int> free_loopback_port() {
  const SOCKET probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET};
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  int size = sizeof(address);
  auto* const any = reinterpret_cast<sockaddr*>(&address);
  const bool is_bound = bind(probe, any, size) == 0 && getsockname(probe, any, &size) == 0;
  closesocket(probe);
  return is_bound ? std::optional<int>(ntohs(address.sin_port)) : std::nullopt;
}

// That is the default here. SO_REUSEADDR would also allow a port that is in use.
void allow_address_reuse(SocketHandle /*socket*/) {}

// Winsock's own error may have been overwritten by now, so the address is tried once more.
std::errc bind_failure(const std::string& host, int port) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found) != 0)
    return std::errc::address_not_available;
  const SOCKET probe = socket(found->ai_family, SOCK_STREAM, 0);
  const int error =
      bind(probe, found->ai_addr, static_cast<int>(found->ai_addrlen)) != 0 ? WSAGetLastError() : 0;
  closesocket(probe);
  freeaddrinfo(found);
  if (error == WSAEACCES) return std::errc::permission_denied;
  return error == WSAEADDRINUSE ? std::errc::address_in_use : std::errc::address_not_available;
}

// Windows tries a refused connection again for two seconds. Each request to "localhost" would wait
// that long on its IPv6 address first.
void prepare_to_connect(SocketHandle socket) {
  // These are SIO_TCP_INITIAL_RTO and its parameters, which MinGW's headers lack.
  constexpr DWORD kSetRetransmission = IOC_IN | IOC_VENDOR | 17;
  struct {
    USHORT usual_round_trip = 0xFFFF;
    UCHAR no_retransmissions = 0xFE;
  } request;
  DWORD size = 0;
  WSAIoctl(native(socket), kSetRetransmission, &request, sizeof request, nullptr, 0, &size, nullptr,
           nullptr);
}

// The new socket is as little inherited as its listener.
SocketHandle accept_connection(SocketHandle listener) {
  const SOCKET accepted = WSAAccept(native(listener), nullptr, nullptr, nullptr, 0);
  if (accepted == INVALID_SOCKET) errno = WSAGetLastError() == WSAECONNRESET ? EINTR : EIO;
  return static_cast<SocketHandle>(accepted);
}

// Shutting down tells the peer, but unlike on Linux it may leave a blocked call waiting.
void break_connection(SocketHandle socket) {
  shutdown(native(socket), SD_BOTH);
  CancelIoEx(reinterpret_cast<HANDLE>(socket), nullptr);  // NOLINT(performance-no-int-to-ptr)
}

void send_last_message(SocketHandle socket, std::string_view message) {
  u_long never_waits = 1;
  ioctlsocket(native(socket), static_cast<long>(FIONBIO), &never_waits);
  send(native(socket), message.data(), static_cast<int>(message.size()), 0);
  shutdown(native(socket), SD_SEND);
}

void drain_and_close(SocketHandle socket, std::chrono::steady_clock::time_point deadline) {
  WSAPOLLFD wanted{.fd = native(socket), .events = POLLIN};
  std::array<char, 1 << 14> discarded{};
  while (true) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    if (left.count() <= 0 || WSAPoll(&wanted, 1, static_cast<int>(left.count())) <= 0 ||
        recv(wanted.fd, discarded.data(), discarded.size(), 0) <= 0)
      break;
  }
  closesocket(wanted.fd);
}

ConnectionBreaker::~ConnectionBreaker() {
  if (copy_ >= 0) closesocket(native(copy_));
}

void ConnectionBreaker::attach(SocketHandle socket) {
  if (copy_ >= 0) closesocket(native(copy_));
  copy_ = -1;
  WSAPROTOCOL_INFOW info{};
  if (WSADuplicateSocketW(native(socket), GetCurrentProcessId(), &info) != 0) return;
  copy_ = static_cast<SocketHandle>(WSASocketW(FROM_PROTOCOL_INFO, FROM_PROTOCOL_INFO,
                                               FROM_PROTOCOL_INFO, &info, 0,
                                               WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT));
}

// The copy was made before the socket was connected, and has to be told that it is.
void ConnectionBreaker::shut_down() {
  if (copy_ < 0) return;
  setsockopt(native(copy_), SOL_SOCKET, SO_UPDATE_CONNECT_CONTEXT, nullptr, 0);
  break_connection(copy_);
}

}  // namespace kvtrie
