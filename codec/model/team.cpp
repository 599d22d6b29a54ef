#include "codec/model/team.h"

#include <system_error>
#include <utility>

#include "codec/float_environment.h"

namespace kvtrie {
namespace {

// Some tens of microseconds, which bridges the gaps between one token's rounds.
constexpr int kSpins = 100'000;

uint32_t await_change(const std::atomic<uint32_t>& number, uint32_t old) {
  for (int i = 0; i < kSpins && number.load(std::memory_order_relaxed) == old; ++i) continue;
  number.wait(old);
  return number;
}

}  // namespace

Team::Team(size_t threads) {
  for (size_t thread = 1; thread < threads; ++thread) {
    try {
      helpers_.emplace_back([this, thread] { help(thread); });
    } catch (const std::system_error&) {
      break;  // the threads that did start share all the work
    }
  }
}

Team::~Team() {
  ending_ = true;
  ++round_;
  round_.notify_all();
}

void Team::help(size_t thread) {
  const DefaultFloatEnvironment environment;
  for (uint32_t seen = await_change(round_, 0); !ending_; seen = await_change(round_, seen)) {
    ++joined_;
    if (open_) work(thread);
    --joined_;
    joined_.notify_all();
  }
}

void Team::work(size_t thread) {
  try {
    for (size_t i = next_++; i < count_ && !failed_; i = next_++) (*job_)(i, thread);
  } catch (...) {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
}

void Team::run(size_t count, const Job& job) {
  job_ = &job;
  count_ = count;
  next_ = 0;
  open_ = true;
  ++round_;
  round_.notify_all();
  work(0);
  open_ = false;
  for (uint32_t left = joined_; left != 0;) left = await_change(joined_, left);
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
}

}  // namespace kvtrie
