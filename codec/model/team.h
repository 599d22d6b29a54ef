#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace kvtrie {

// Threads that stay alive between rounds of work. A token takes hundreds of rounds, each shorter
// than the start of a thread.
class Team {
 public:
  using Job = std::function<void(size_t index, size_t thread)>;

  explicit Team(size_t threads);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  size_t threads() const { return helpers_.size() + 1; }
  // Runs jobs 0 to count - 1, and rethrows the first error. The caller is thread 0.
  void run(size_t count, const Job& job);

 private:
  void help(size_t thread);
  void work(size_t thread);

  const Job* job_ = nullptr;
  size_t count_ = 0;
  std::exception_ptr error_;
  std::atomic<size_t> next_ = 0;
  std::atomic<uint32_t> round_ = 0;
  // A helper joins a round only while it is open, so none is waited for that has not begun.
  std::atomic<uint32_t> joined_ = 0;
  std::atomic<bool> open_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> ending_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace kvtrie
