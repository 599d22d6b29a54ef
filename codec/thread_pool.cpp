#include "codec/thread_pool.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "codec/float_environment.h"

namespace kvtrie {
namespace {

// This many spins take some tens of microseconds, which bridges the gaps between one token's
// rounds.
constexpr int kSpins = 100'000;

uint32_t await_change(const std::atomic<uint32_t>& number, uint32_t old) {
  for (int i = 0; i < kSpins && number.load(std::memory_order_relaxed) == old; ++i) continue;
  number.wait(old);
  return number;
}

}  // namespace

void ThreadPool::start_helpers(size_t count) {
  while (helpers_.size() < count) {
    try {
      helpers_.emplace_back(&ThreadPool::help, this, helpers_.size() + 1, round_.load());
    } catch (const std::system_error&) {
      return;  // The threads that did start share all the work.
    }
  }
}

void ThreadPool::stop() {
  ending_ = true;
  ++round_;
  round_.notify_all();
  helpers_.clear();
  ending_ = false;
}

void ThreadPool::help(size_t thread, uint32_t first_round) {
  const DefaultFloatEnvironment environment;
  for (uint32_t seen = await_change(round_, first_round); !ending_;
       seen = await_change(round_, seen)) {
    ++joined_;
    if (open_) work(thread);
    --joined_;
    joined_.notify_all();
  }
}

void ThreadPool::work(size_t thread) {
  try {
    for (size_t i = next_++; i < count_ && !failed_; i = next_++) (*job_)(i, thread);
  } catch (...) {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
}

void ThreadPool::run(size_t count, const Job& job) {
  if (count <= 1 || threads_ == 1 || busy_.exchange(true)) {
    for (size_t i = 0; i < count; ++i) job(i, 0);
    return;
  }
  start_helpers(std::min(count, threads_) - 1);
  job_ = &job;
  count_ = count;
  next_ = 0;
  open_ = true;
  ++round_;
  round_.notify_all();
  work(0);
  open_ = false;
  for (uint32_t left = joined_; left != 0;) left = await_change(joined_, left);
  const std::exception_ptr error = std::exchange(error_, nullptr);
  failed_ = false;
  busy_ = false;
  if (error) std::rethrow_exception(error);
}

}  // namespace kvtrie
