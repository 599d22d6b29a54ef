#pragma once

// Only the .cpp files of this folder, and of those below it, include this header.

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace kvtrie {

// Syncs a file on a thread of its own, for File::start_sync. Linux's sync_file_range would need no
// thread, but it leaves the data in the disk's own cache, and emptying that took a quarter of the
// time of a large pack.
class BackgroundSync {
 public:
  // `sync` returns 0 or the system's error number.
  explicit BackgroundSync(std::function<int()> sync) : sync_(std::move(sync)) {}

  void request();
  // Ends the thread, syncs once more, and returns the error of any sync since the last call.
  int finish();

 private:
  void keep_syncing(const std::stop_token& stop);

  std::function<int()> sync_;
  std::mutex mutex_;
  std::condition_variable_any wakes_;
  bool is_wanted_ = false;
  std::atomic<int> error_ = 0;
  std::jthread thread_;
};

}  // namespace kvtrie
