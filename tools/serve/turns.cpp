#include "tools/serve/turns.h"

#include "codec/error.h"

namespace kvtrie {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{50};

}  // namespace

Turns::Turn::Turn(Turns& turns, const Abandoned& is_abandoned) : turns_(turns) {
  {
    const std::scoped_lock lock(turns.mutex_);
    turns.queue_.push_back(this);
  }
  const auto is_first = [&] {
    const std::scoped_lock lock(turns.mutex_);
    return turns.queue_.front() == this;
  };
  try {
    turns.wait(is_first, is_abandoned);
  } catch (...) {
    leave();
    throw;
  }
}

Turns::Turn::~Turn() { leave(); }

void Turns::Turn::leave() {
  {
    const std::scoped_lock lock(turns_.mutex_);
    turns_.queue_.remove(this);
  }
  turns_.wake();
}

bool Turns::is_wanted() {
  const std::scoped_lock lock(mutex_);
  return queue_.size() > 1;
}

void Turns::wait(const std::function<bool()>& is_ready, const Abandoned& is_abandoned,
                 Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  while (Clock::now() < deadline) {
    const uint64_t seen = wakes_;
    lock.unlock();
    if (is_ready()) return;
    if (is_abandoned && is_abandoned()) fail(ErrorKind::kInterrupted, "the request was abandoned");
    lock.lock();
    woken_.wait_until(lock, std::min(deadline, Clock::now() + kWatchInterval),
                      [&] { return wakes_ != seen; });
  }
}

void Turns::wake() {
  const std::scoped_lock lock(mutex_);
  ++wakes_;
  woken_.notify_all();
}

}  // namespace kvtrie
