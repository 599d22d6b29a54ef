#include "tools/http/connection_refuser.h"

#include <functional>

namespace kvtrie {
namespace {

// A client gets this long to finish sending, so that it comes to read the reply. Only this many are
// waited for, as each holds a descriptor.
constexpr std::chrono::seconds kLingerTime{1};
constexpr size_t kMostClosing = 64;

}  // namespace

ConnectionRefuser::ConnectionRefuser(std::string reply)
    : reply_(std::move(reply)), thread_(std::bind_front(&ConnectionRefuser::close_all, this)) {}

void ConnectionRefuser::turn_away(SocketHandle socket) {
  send_last_message(socket, reply_);
  const std::scoped_lock lock(mutex_);
  // The oldest has had the most time to read its reply.
  if (closing_.size() == kMostClosing) {
    drain_and_close(closing_.front().first, {});
    closing_.pop_front();
  }
  closing_.emplace_back(socket, std::chrono::steady_clock::now() + kLingerTime);
  changed_.notify_one();
}

void ConnectionRefuser::close_all(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !closing_.empty(); })) {
    const auto [socket, deadline] = closing_.front();
    closing_.pop_front();
    lock.unlock();
    drain_and_close(socket, deadline);
    lock.lock();
  }
}

}  // namespace kvtrie
