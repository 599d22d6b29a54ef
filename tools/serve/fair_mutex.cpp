#include "tools/serve/fair_mutex.h"

#include "codec/error.h"

namespace kvtrie {
namespace {

// Nothing signals that a waiter is abandoned, so that is polled, more often than a user can notice.
constexpr std::chrono::milliseconds kWatchInterval{50};

}  // namespace

FairMutex::Lock::Lock(FairMutex& owner, const Abandoned& is_abandoned) : owner_(owner) {
  {
    const std::scoped_lock lock(owner.mutex_);
    owner.queue_.push_back(this);
  }
  const auto is_first = [&] {
    const std::scoped_lock lock(owner.mutex_);
    return owner.queue_.front() == this;
  };
  try {
    owner.wait(is_first, is_abandoned);
  } catch (...) {
    leave();
    throw;
  }
}

FairMutex::Lock::~Lock() { leave(); }

void FairMutex::Lock::leave() {
  {
    const std::scoped_lock lock(owner_.mutex_);
    owner_.queue_.remove(this);
  }
  owner_.notify();
}

bool FairMutex::has_waiters() {
  const std::scoped_lock lock(mutex_);
  return queue_.size() > 1;
}

void FairMutex::wait(const std::function<bool()>& is_ready, const Abandoned& is_abandoned,
                     Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  while (Clock::now() < deadline) {
    const uint64_t seen = notifications_;
    lock.unlock();
    if (is_ready()) return;
    if (is_abandoned && is_abandoned()) fail(ErrorKind::kInterrupted, "the request was abandoned");
    lock.lock();
    notified_.wait_until(lock, std::min(deadline, Clock::now() + kWatchInterval),
                         [&] { return notifications_ != seen; });
  }
}

void FairMutex::notify() {
  const std::scoped_lock lock(mutex_);
  ++notifications_;
  notified_.notify_all();
}

}  // namespace kvtrie
