#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "tools/serve/http/http.h"

namespace kvtrie {

using Clock = std::chrono::steady_clock;

// A mutex that is given out in order of arrival, and whose waiters may give up. It is also the
// condition variable on which its holder waits.
class FairMutex {
 public:
  // Holds the mutex for as long as it lives.
  class Lock {
   public:
    // Waits for the mutex. Throws kInterrupted if `is_abandoned` becomes true first.
    Lock(FairMutex& owner, const Abandoned& is_abandoned);
    ~Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    void leave();

    FairMutex& owner_;
  };

  // Returns whether any thread is queued behind the holder.
  bool has_waiters();

  // Waits until `is_ready` is true or the deadline has passed, without giving up the mutex.
  // `is_ready` is asked again after each `notify`. Throws kInterrupted if `is_abandoned` becomes
  // true first.
  void wait(const std::function<bool()>& is_ready, const Abandoned& is_abandoned,
            Clock::time_point deadline = Clock::time_point::max());
  void notify();

 private:
  std::mutex mutex_;  // This guards the members below.
  std::condition_variable notified_;
  uint64_t notifications_ = 0;
  std::list<const Lock*> queue_;  // The first is the holder.
};

}  // namespace kvtrie
