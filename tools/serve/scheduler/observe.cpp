#include <algorithm>

#include "tools/http/http.h"
#include "tools/serve/scheduler/scheduler.h"

namespace kvtrie {
namespace {

using Kind = SlotRequest::Kind;
using Outcome = Moved::Outcome;

// People set --cache-reuse to a few hundred tokens. A server that passes up a longer run has it
// off.
constexpr uint32_t kLongestUsualChunk = 1024;
// When the server has slept before a save, later saves come this many times sooner.
constexpr int kSoonerAfterSleep = 4;
// After a meeting has failed, the next waits from the first of these times to the second.
constexpr Clock::duration kFirstMeetingDelay = std::chrono::seconds(5);
constexpr Clock::duration kLongestMeetingDelay = std::chrono::minutes(10);

double moving_average(double old, double fresh) { return (old + fresh) / 2; }

class Observer {
 public:
  Observer(SchedulerState& state, std::vector<Action>& actions)
      : state_(state), actions_(actions) {}

  void operator()(Tick /*tick*/) const {}
  void operator()(Stopping /*stopping*/) const { state_.stopping_since = state_.now; }

  void operator()(SaveAll /*save_all*/) const { state_.saving_all_since = state_.now; }
  void operator()(Borrow borrow) const { state_.borrow = borrow; }

  void operator()(Arrived arrival) const {
    state_.is_loan_put_off = false;
    state_.jobs.push_back({.arrival = std::move(arrival), .arrived_at = state_.now});
  }

  void operator()(Found found) const {
    --state_.searches_running;
    Job* const job = state_.find_job(found.id);
    if (job == nullptr || job->search != Job::Search::kRunning) return;
    job->search = Job::Search::kDone;
    job->offer = std::move(found.offer);
  }

  void operator()(Met met) const {
    state_.is_meeting = state_.is_stale = false;
    for (Job& job : state_.jobs) job.has_met_server = true;
    state_.has_told_of_staleness = false;
    state_.meeting_delay =
        met.signature.empty() && met.has_emptied_slots
            ? std::clamp(2 * state_.meeting_delay, kFirstMeetingDelay, kLongestMeetingDelay)
            : Clock::duration();
    state_.next_meeting_at = state_.now + state_.meeting_delay;
    if (met.is_known) return;
    state_.signature = std::move(met.signature);
    state_.server = met.server;
    state_.slots.assign(met.server ? met.server->slots : 0, {});
    state_.copies.clear();
    state_.has_restored_window = false;
    state_.min_chunk = SchedulerState().min_chunk;
    state_.has_moved_chunks = false;
    for (Job& job : state_.jobs)
      job = {.arrival = job.arrival, .arrived_at = job.arrived_at, .has_met_server = true};
  }

  void operator()(Slept slept) const {
    bool has_lost = false;
    for (SlotState& slot : state_.slots) {
      if (!slot.is_idle() || slot.changed_at > slept.seen_at) continue;
      has_lost = has_lost || (slot.content.is_unsaved && slot.content.max_tokens >= kMinGainTokens);
      slot.content = {};
      slot.task.reset();
    }
    std::erase_if(state_.copies, [](const SlotContent& copy) { return copy.session.empty(); });
    if (!has_lost) return;
    state_.save_idle /= kSoonerAfterSleep;
    actions_.emplace_back(Log{
        .line = fmt::format("the server went to sleep before a slot was saved, so slots are now "
                            "saved after {:.2g} s; keep --save-idle below its --sleep-idle-seconds",
                            std::chrono::duration<double>(state_.save_idle).count()),
        .is_warning = true});
  }

  void operator()(Finished end) const {
    state_.last_job_at = state_.now;
    Job* const job = state_.find_job(end.id);
    if (job == nullptr) return;
    job->end = end;
    if (job->phase == Job::Phase::kWaiting || !end.was_sent || !state_.server || state_.is_stale)
      return drop(*job);
    job->phase = Job::Phase::kEnded;
    job->queued_by = state_.now;
    learn_from(*job);
    if (job->slot) return record(*job);
    if (is_refusal(end.status)) return drop(*job);
    // A survey shows neither an edit of a slot, nor whether its rows are tainted.
    const bool taints = job->taints_slot(*state_.server);
    if (taints) state_.tainted_at = state_.now;
    if (state_.server->shows_slots && !job->request().edits_slots && !taints) return;
    lose_idle_slots();
    drop_unplaced(*job);
  }

  void operator()(const Surveyed& surveyed) const {
    const Clock::time_point began = state_.surveyed_at = *state_.survey_running_since;
    state_.survey_running_since.reset();
    std::vector<Job*> unplaced;
    for (Job& job : state_.jobs) {
      if (job.is_unplaced()) unplaced.push_back(&job);
    }
    const bool is_answered = surveyed.slots.size() == state_.slots.size();
    std::vector<uint32_t> changed;
    for (uint32_t id = 0; id < state_.slots.size(); ++id) {
      SlotState& slot = state_.slots[id];
      if (slot.is_running || slot.move || slot.changed_at > began) continue;
      slot.is_doubtful = false;
      if (!is_answered) slot.is_taken = false;
      if (is_answered && take_report(slot, surveyed.slots[id], !unplaced.empty()))
        changed.push_back(id);
    }
    if (unplaced.size() == 1 && changed.size() == 1 && unplaced[0]->request().kind != Kind::kOther)
      return place(*unplaced[0], changed[0]);
    for (const uint32_t id : changed) state_.lose_content(state_.slots[id]);
    for (Job* const job : unplaced) {
      if (job->phase != Job::Phase::kEnded || job->queued_by > began) continue;
      if (!is_answered) lose_idle_slots();
      drop_unplaced(*job);
    }
  }

  void operator()(Moved moved) const {
    SlotState& slot = state_.slots[moved.slot];
    const Move::Kind kind = *std::exchange(slot.move, std::nullopt);
    slot.changed_at = state_.now;
    if (kind != Move::Kind::kSave) slot.task.reset();
    if (kind == Move::Kind::kLend && moved.outcome != Outcome::kDone) state_.is_loan_put_off = true;
    // A slot that may still hold another key's rows is erased when the server is met again.
    if (kind == Move::Kind::kErase && slot.key_tag != 0) {
      state_.is_stale = state_.is_stale || moved.outcome != Outcome::kDone;
      if (!slot.may_get_loose_job) slot.key_tag = 0;
    }
    if (moved.outcome == Outcome::kOtherServer) {
      state_.is_stale = true;
      return;
    }
    if (moved.outcome == Outcome::kEmpty) return state_.lose_content(slot);
    // Whatever a restore or an erase has replaced may still be in the server's own cache.
    const bool replaces = kind == Move::Kind::kRestore || kind == Move::Kind::kErase;
    if (replaces && (moved.outcome == Outcome::kDone || moved.content.tokens.empty()))
      state_.lose_content(slot);
    slot.content = std::move(moved.content);
    state_.worst_origin = std::max(state_.worst_origin, slot.content.origin);
    for (SlotContent& copy : moved.copies) state_.add_copy(std::move(copy));
    if (kind == Move::Kind::kRestore) {
      record_restore(slot, moved);
    } else if (moved.outcome == Outcome::kFailed && slot.content.is_unsaved) {
      ++slot.failed_saves;
      slot.save_failed_at = state_.now;
    }
    if (moved.outcome == Outcome::kAsleep) (*this)(Slept{.seen_at = state_.now});
  }

 private:
  void drop(Job& job) const {
    if (job.slot) {
      SlotState& slot = state_.slots[*job.slot];
      slot.owner.reset();
      slot.is_running = false;
      if (!slot.restoring.empty() && slot.restoring_for == job.arrival.id)
        actions_.emplace_back(Interrupt{.slot = *job.slot});
    }
    state_.jobs.remove_if([&](const Job& other) { return &other == &job; });
  }

  // A text that ended in an unknown slot may be in any whose content is not known, and a save of
  // each will tell.
  void drop_unplaced(Job& job) const {
    if (job.request().kind == Kind::kText && !state_.server->has_adapters &&
        !state_.has_run_private) {
      SlotContent guess;
      guess.record(job.arrival.request, job.end.status, job.end.counts, *state_.server);
      guess.origin = state_.worst_origin;
      if (guess.origin >= Origin::kContinued) guess.decoded_tokens = UINT32_MAX;
      guess.may_be_empty = true;
      guess.is_counted = false;
      guess.max_tokens = state_.server->context_tokens;
      for (SlotState& slot : state_.slots) {
        if (slot.is_idle() && slot.content.tokens.empty() && slot.content.min_reuse == 0)
          slot.content = guess;
      }
    }
    drop(job);
  }

  void lose_idle_slots() const {
    for (SlotState& slot : state_.slots) {
      if (!slot.is_running && !slot.move) state_.lose_content(slot);
      slot.task.reset();
    }
  }

  void learn_from(const Job& job) const {
    const ReplyCounts& counts = job.end.counts;
    if (counts.prefill_ms && counts.prefilled_tokens.value_or(0) >= kMinTimedTokens) {
      const double seconds = *counts.prefill_ms / 1000 / *counts.prefilled_tokens;
      state_.prefill_token_seconds =
          moving_average(state_.prefill_token_seconds.value_or(seconds), seconds);
    }
    const uint32_t longest = job.expected_chunks.longest;
    if (longest == 0 || !counts.reused_tokens || job.request().min_chunk) return;
    if (*counts.reused_tokens > job.expected_prefix) {
      state_.has_moved_chunks = true;
    } else if (*counts.reused_tokens == job.expected_prefix) {
      state_.min_chunk = longest >= kLongestUsualChunk ? 0 : longest + 1;
    }
  }

  // Updates the slot in which the job has ended, and drops the job.
  void record(Job& job) const {
    SlotState& slot = state_.slots[*job.slot];
    const ServerBehaviour& server = *state_.server;
    // If the request never ran, the slot still has rows whose adapters are not known.
    const bool may_hold_other_rows =
        server.has_adapters && slot.content.tokens.empty() && !job.end.counts.reused_tokens;
    slot.content.record(job.arrival.request, job.end.status, job.end.counts, server);
    if (slot.content.has_other_rows || slot.content.may_be_shifted) {
      slot.content.origin = std::max(slot.content.origin, state_.worst_origin);
      if (state_.worst_origin >= Origin::kContinued)
        slot.content.decoded_tokens =
            static_cast<uint32_t>(job.end.counts.reused_tokens.value_or(UINT32_MAX));
    }
    const bool may_not_have_run = job.end.status != kHttpOk &&
                                  (job.end.status != 0 || job.end.counts.bytes == 0) &&
                                  !is_refusal(job.end.status);
    if (job.arrived_at < state_.tainted_at || (state_.has_run_private && may_not_have_run) ||
        (may_hold_other_rows && slot.content.may_be_empty))
      state_.lose_content(slot);
    slot.used_at = slot.changed_at = state_.now;
    slot.failed_saves = 0;
    slot.is_taken = job.end.status == 0 && job.request().is_resumable && server.shows_slots;
    uint64_t cells = 0;
    for (const SlotState& any : state_.slots) cells += any.content.max_tokens;
    for (const Job& other : state_.jobs)
      cells += &other != &job ? other.request().tokens.size() : 0;
    // When the shared cells run out, the server empties idle slots.
    for (SlotState& other : state_.slots) {
      if (&other != &slot && server.shared_cells != 0 && cells > server.shared_cells &&
          server.shows_tokens && !other.content.tokens.empty())
        other.is_doubtful = true;
    }
    drop(job);
  }

  // Returns whether a request that was not sent to this slot has run there.
  bool take_report(SlotState& slot, const SlotReport& report, bool has_unplaced) const {
    const bool has_changed =
        slot.task ? report.task != *slot.task : report.is_busy && has_unplaced && !slot.is_taken;
    slot.task = report.task;
    // A cancelled request may still be running, but the server is about to end it.
    slot.is_taken = report.is_busy && (slot.is_taken || has_changed);
    if (has_changed || report.is_busy || !report.tokens || !state_.server->shows_tokens)
      return has_changed;
    if (*report.tokens == 0) {
      state_.lose_content(slot);
    } else if (slot.content.is_unsaved) {
      slot.content.max_tokens = *report.tokens;
      slot.content.is_counted = true;
    }
    return false;
  }

  void place(Job& job, uint32_t id) const {
    SlotState& slot = state_.slots[id];
    // A request that was waiting for this slot must choose again.
    if (Job* const owner = slot.owner ? state_.find_job(*slot.owner) : nullptr) {
      owner->slot.reset();
      owner->restored.reset();
    }
    if (!slot.content.is_continued_by(job.request().tokens)) state_.keep_if_unsaved(slot.content);
    for (SlotState& other : state_.slots) {
      if (state_.server->empties_idle_slots && &other != &slot && other.is_idle() &&
          other.changed_at < job.arrived_at)
        state_.lose_content(other);
    }
    job.slot = id;
    slot.owner = job.arrival.id;
    slot.is_running = true;
    slot.is_taken = false;
    if (job.phase == Job::Phase::kEnded) record(job);
  }

  void record_restore(SlotState& slot, const Moved& moved) const {
    const std::string session = std::exchange(slot.restoring, {});
    if (moved.codec) {
      // A slow restore may be the last that is tried, so it counts for less than a quick one.
      double& known =
          state_.restore_byte_seconds.try_emplace(*moved.codec, moved.byte_seconds).first->second;
      known = std::min(moved.byte_seconds, moving_average(known, moved.byte_seconds));
    }
    if (slot.content.min_reuse != 0) state_.has_restored_window = true;
    Job* const job = slot.owner == slot.restoring_for ? state_.find_job(*slot.owner) : nullptr;
    if (job == nullptr) return;
    for (SlotContent& copy : state_.copies) {
      if (moved.outcome == Outcome::kFailed && copy.session == session) copy.session.clear();
    }
    if (moved.outcome == Outcome::kDone) {
      job->restored = {.session = session,
                       .tokens = slot.content.common_tokens(job->request().tokens),
                       .seconds = moved.seconds};
    } else if (moved.outcome == Outcome::kTooFewCells && !job->lacks_cells) {
      job->lacks_cells = true;
    } else {
      job->passed_over.push_back(session);
      job->search = Job::Search::kNone;
      job->offer.reset();
    }
  }

  SchedulerState& state_;
  std::vector<Action>& actions_;
};

}  // namespace

void observe(SchedulerState& state, Event event, std::vector<Action>& actions) {
  std::visit(Observer(state, actions), std::move(event));
}

}  // namespace kvtrie
