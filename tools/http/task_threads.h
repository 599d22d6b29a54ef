#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace kvtrie {

// Runs each task on a thread of its own, so that none waits for another. Any thread may use it.
class TaskThreads {
 public:
  TaskThreads() = default;
  ~TaskThreads() { join(); }
  TaskThreads(const TaskThreads&) = delete;
  TaskThreads& operator=(const TaskThreads&) = delete;

  // Returns false if `most` tasks are running, or if the system has no thread to spare. The task
  // must not throw.
  bool start(const std::function<void()>& task, size_t most = SIZE_MAX);
  // Waits for all tasks, also for those that they start.
  void join();

 private:
  struct Thread {
    std::atomic<bool> has_ended = false;
    std::jthread thread;
  };

  std::mutex mutex_;
  std::list<Thread> threads_;
};

}  // namespace kvtrie
