#pragma once

#include <condition_variable>

#include "tools/http/task_threads.h"
#include "tools/serve/backend.h"
#include "tools/serve/counters.h"
#include "tools/serve/scheduler/scheduler.h"

namespace kvtrie {

// The executor feeds events to the scheduler, and has the backend carry out its actions, each on a
// thread of its own. Its lock is held only for a step of the scheduler. Any thread may call it.
class Executor {
 public:
  Executor(Backend& backend, SchedulerState initial, Counters& counters);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // Numbers the request, and returns once it may be sent. A Finished event must follow. Throws
  // kInterrupted if `is_abandoned` becomes true first.
  Dispatch admit(Arrived arrival, const Abandoned& is_abandoned);
  void post(Event event);
  // Returns whether no request is waiting or running.
  bool is_quiet();
  // Saves the idle slots, and goes on serving. Throws kInterrupted if it is abandoned.
  void save_all(const Abandoned& is_abandoned);

  // Saves every slot, once no request is left. Returns false if one could not be saved.
  bool stop();

 private:
  void post_locked(Event event);
  // Returns the event that says that the action has failed, if it could not be started.
  std::optional<Event> perform(Action action);
  std::optional<Event> start(const std::function<Event()>& work, const Event& failure);
  void keep_time(const std::stop_token& stop);

  Backend& backend_;
  Counters& counters_;
  std::mutex mutex_;
  SchedulerState state_;
  RequestId last_id_ = 0;
  std::map<RequestId, Dispatch> dispatches_;
  std::optional<Stopped> stopped_;
  std::condition_variable decided_;  // This is notified of each Dispatch, SavedAll and Stopped.
  std::condition_variable_any rescheduled_;
  std::map<uint32_t, std::shared_ptr<std::atomic<bool>>> interrupts_;  // These are by slot.
  std::atomic<bool> gives_up_ = false;
  TaskThreads tasks_;
  std::jthread timer_;
};

}  // namespace kvtrie
