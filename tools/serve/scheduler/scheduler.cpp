#include "tools/serve/scheduler/scheduler.h"

#include <algorithm>

namespace kvtrie {
namespace {

// The archive has the older ones, so this need only cover the saves that are waiting to be stored,
// and the conversations that are going on.
constexpr size_t kMostCopies = 64;

}  // namespace

Job* SchedulerState::find_job(RequestId id) {
  const auto found = std::ranges::find(jobs, id, [](const Job& job) { return job.arrival.id; });
  return found != jobs.end() ? &*found : nullptr;
}

void SchedulerState::add_copy(SlotContent copy) {
  std::erase_if(copies, [&](const SlotContent& old) {
    const bool is_covered = old.tokens.size() <= copy.tokens.size() &&
                            std::equal(old.tokens.begin(), old.tokens.end(), copy.tokens.begin());
    return is_covered && old.key_tag == copy.key_tag &&
           (old.session.empty() || !copy.session.empty()) &&
           ((server && server->rewinds) || old.tokens.size() == copy.tokens.size());
  });
  if (copies.size() == kMostCopies) copies.pop_front();
  copies.push_back(std::move(copy));
}

void SchedulerState::lose_content(SlotState& slot) {
  keep_if_unsaved(std::exchange(slot.content, {}));
  slot.failed_saves = 0;
}

void SchedulerState::keep_if_unsaved(SlotContent content) {
  if (!(content.is_unsaved || content.is_private) || content.tokens.size() < kMinGainTokens) return;
  content.session.clear();
  content.request.reset();
  add_copy(std::move(content));
}

std::vector<Action> step(SchedulerState& state, Event event, Clock::time_point now) {
  // No two steps have the same time, so times also tell the order of events.
  state.now = std::max(now, state.now + Clock::duration(1));
  state.wake_at = Clock::time_point::max();
  std::vector<Action> actions;
  observe(state, std::move(event), actions);
  plan(state, actions);
  return actions;
}

}  // namespace kvtrie
