#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "tools/serve/http/http.h"

namespace kvtrie {

using Clock = std::chrono::steady_clock;

// A lock that is given out in order of arrival, and whose waiters may give up.
class Turns {
 public:
  class Turn {
   public:
    // Throws kInterrupted if it is abandoned first.
    Turn(Turns& turns, const Abandoned& is_abandoned);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    void leave();

    Turns& turns_;
  };

  // Whether anybody waits behind the holder.
  bool is_wanted();

  // Until `is_ready`, which is asked again after each `wake`, or until the deadline. Throws
  // kInterrupted if it is abandoned first.
  void wait(const std::function<bool()>& is_ready, const Abandoned& is_abandoned,
            Clock::time_point deadline = Clock::time_point::max());
  void wake();

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  uint64_t wakes_ = 0;
  std::list<const Turn*> queue_;
};

}  // namespace kvtrie
