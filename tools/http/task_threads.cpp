#include "tools/http/task_threads.h"

namespace kvtrie {

bool TaskThreads::start(const std::function<void()>& task, size_t most) try {
  const std::scoped_lock lock(mutex_);
  threads_.remove_if([](const Thread& one) { return one.has_ended.load(); });
  if (threads_.size() >= most) return false;
  std::list<Thread> fresh(1);
  fresh.front().thread = std::jthread([task, &has_ended = fresh.front().has_ended] {
    task();
    has_ended = true;
  });
  threads_.splice(threads_.end(), fresh);
  return true;
} catch (const std::exception&) {
  return false;
}

void TaskThreads::join() {
  while (true) {
    std::list<Thread> running;  // Its threads are joined after the lock is released.
    const std::scoped_lock lock(mutex_);
    if (threads_.empty()) return;
    running.swap(threads_);
  }
}

}  // namespace kvtrie
