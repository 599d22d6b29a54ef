#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace kvtrie {

// The pool's threads stay alive between rounds of work. A model's token takes hundreds of rounds,
// each shorter than the start of a thread. The threads start when a round first needs them.
class ThreadPool {
 public:
  using Job = std::function<void(size_t index, size_t thread)>;

  explicit ThreadPool(size_t threads) : threads_(threads) {}
  ~ThreadPool() { stop(); }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  size_t threads() const { return threads_; }
  // Runs jobs 0 to count - 1, and rethrows the first error. The caller is thread 0. A round that a
  // job starts runs on that job's thread alone, unless the job is the only one of its round.
  void run(size_t count, const Job& job);
  // Ends the threads until the next round. A library does this before it returns to a program
  // that may fork.
  void stop();

 private:
  void start_helpers(size_t count);
  void help(size_t thread, uint32_t first_round);
  void work(size_t thread);

  size_t threads_;
  const Job* job_ = nullptr;
  size_t count_ = 0;
  std::exception_ptr error_;
  std::atomic<size_t> next_ = 0;
  std::atomic<uint32_t> round_ = 0;
  // A helper joins a round only while it is open, so none is waited for that has not begun.
  std::atomic<uint32_t> joined_ = 0;
  std::atomic<bool> open_ = false;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> ending_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace kvtrie
