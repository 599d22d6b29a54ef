#include "tools/serve/llama/slot_lender.h"

#include "codec/error.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

// A server may fall asleep after a second, and would lose what the slot holds.
constexpr auto kLongestUnused = 700ms;
constexpr auto kWatchInterval = 2ms;
constexpr auto kAskInterval = 200ms;

}  // namespace

void SlotLender::lend(const LlamaClient& client, uint32_t slot, const std::string& signature,
                      const Abandoned& should_end) {
  std::unique_lock lock(mutex_);
  const Loan& loan = loan_.emplace(Loan{.slot = {.client = client, .id = slot, .is_new = true},
                                        .signature = signature,
                                        .should_end = should_end,
                                        .used_at = Clock::now()});
  changed_.notify_all();
  while (is_in_step_ || (!should_end() && Clock::now() < loan.used_at + kLongestUnused))
    changed_.wait_for(lock, kWatchInterval);
  loan_.reset();
}

// A step is never broken off, since the server might then carry it out after the slot has been
// erased.
void SlotLender::take_step(const std::string& signature,
                           const std::function<void(const HeldSlot&)>& step,
                           const std::function<void()>& ask) {
  std::unique_lock lock(mutex_);
  const auto has_slot = [&] { return loan_ && !loan_->should_end(); };
  while (!has_slot()) {
    lock.unlock();
    ask();
    lock.lock();
    changed_.wait_for(lock, kAskInterval, has_slot);
  }
  Loan& loan = loan_.value();
  if (loan.signature != signature) fail(ErrorKind::kIo, "the server has been replaced");
  const HeldSlot slot = loan.slot;
  loan.slot.is_new = false;
  is_in_step_ = true;
  lock.unlock();
  std::exception_ptr error;
  try {
    step(slot);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  is_in_step_ = false;
  loan.used_at = Clock::now();
  changed_.notify_all();
  if (error) std::rethrow_exception(error);
}

}  // namespace kvtrie
