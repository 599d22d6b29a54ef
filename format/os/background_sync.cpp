#include "format/os/background_sync.h"

#include <system_error>

namespace kvtrie {

void BackgroundSync::request() try {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable())
    thread_ = std::jthread(std::bind_front(&BackgroundSync::keep_syncing, this));
  is_wanted_ = true;
  wakes_.notify_one();
} catch (const std::system_error&) {
  return;  // With no thread to spare, `finish` does all the work.
}

int BackgroundSync::finish() {
  thread_ = {};
  const int error = error_.exchange(0);
  return error != 0 ? error : sync_();
}

void BackgroundSync::keep_syncing(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (wakes_.wait(lock, stop, [&] { return is_wanted_; }) && !stop.stop_requested()) {
    is_wanted_ = false;
    lock.unlock();
    if (const int error = sync_()) error_ = error;
    lock.lock();
  }
}

}  // namespace kvtrie
