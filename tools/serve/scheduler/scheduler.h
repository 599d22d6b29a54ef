#pragma once

// The scheduler decides which slot each request gets, and when slots are saved and restored. It is
// a pure function, `step`, from a state and an event to actions. It reads no clock, takes no lock
// and calls no server, so a simulation can put it through any order of events.
//
//   slot_content.h  what a slot is believed to hold, and what the server would reuse of that;
//   messages.h      the events and the actions;
//   observe.cpp     brings the state up to date with an event;
//   choice.cpp      finds a request's best slot, and the best source of its prefix;
//   plan.cpp        takes each waiting request, and each idle slot, one step further.
//
// Its rule is that no request reuses less or waits longer than with no proxy, apart from a slot's
// own save or restore. So:
//
//   - A waiting request holds nothing but the slot that is being prepared for it. Others overtake.
//   - A slot is saved before it is overwritten. A **copy** stands for each recent save, and so for
//     what the server alone would have kept in its own cache in memory.
//   - A request that the server may serve better is sent **loose**, with no `id_slot`. A survey of
//     the slots then tells where it went.
//   - A slot that is running a request is never saved, restored or erased.
//   - A slot is lent to the trainer only while all are idle and saved. Any request ends the loan,
//     and is sent once that slot is erased, as the server might otherwise copy it into its cache.
//
// Two promises to clients come before that rule:
//
//   - No slot is saved that may hold a request which was not to be stored.
//   - Where keys are isolated, a slot is erased before another key gets it. A request that must go
//     loose waits until no slot holds another key's rows.

#include <deque>
#include <list>
#include <map>

#include "tools/serve/scheduler/messages.h"

namespace kvtrie {

// A job is a request, from its arrival until the slots' state shows its end.
struct Job {
  enum class Phase : uint8_t { kWaiting, kRunning, kEnded };
  enum class Search : uint8_t { kNone, kRunning, kDone };

  Arrived arrival;
  Clock::time_point arrived_at;
  Phase phase = Phase::kWaiting;
  std::optional<uint32_t> slot;  // This is prepared for it, or runs it.
  bool has_met_server = false;

  Search search = Search::kNone;
  std::optional<Offer> offer;
  uint32_t searched_from = 0;            // The search passed over shorter prefixes.
  std::vector<std::string> passed_over;  // These sessions are not tried again.
  std::optional<Restored> restored;
  bool lacks_cells = false;
  bool awaits_whole_server = false;  // It is isolated, and must go loose.

  // These are set when it is sent.
  Clock::time_point queued_by;  // The server has queued it by then, or it ended then.
  bool relies_on_slot = false;
  uint32_t expected_prefix = 0;
  ChunkReuse expected_chunks;

  Finished end;

  const SlotRequest& request() const { return *arrival.request; }
  // Returns whether it was sent loose, and no survey has yet shown where it went.
  bool is_unplaced() const { return phase != Phase::kWaiting && !slot; }
  // Returns whether its rows must never be saved: it is private, or may have adapters of its own.
  bool taints_slot(const ServerBehaviour& server) const {
    return !request().may_be_stored ||
           (server.has_adapters && request().kind != SlotRequest::Kind::kText);
  }
};

struct SlotState {
  SlotContent content;
  std::optional<RequestId> owner;
  bool is_running = false;  // Its owner has been sent.
  std::optional<Move::Kind> move;
  bool is_move_urgent = false;
  bool may_get_loose_job = false;  // One was on its way when the move began.
  // This session is being restored, for that request.
  std::string restoring;
  RequestId restoring_for = 0;

  bool is_taken = false;        // The server is running something there that no job accounts for.
  bool is_doubtful = false;     // A survey is to tell whether the server has emptied it.
  std::optional<int64_t> task;  // The last survey reported this, and nothing of ours has run since.

  Clock::time_point used_at;     // Its last request ended then.
  Clock::time_point changed_at;  // An earlier survey says nothing about it.
  Clock::time_point save_failed_at;
  int failed_saves = 0;
  KeyTag key_tag =
      0;  // The slot may hold rows of this key, whatever its content is believed to be.

  bool is_idle() const { return !is_running && !is_taken && !move; }
  bool is_foreign_to(const Job& job) const {
    return key_tag != 0 && key_tag != job.request().key_tag;
  }
};

struct SchedulerState {
  Clock::duration save_idle{};  // A slot is saved once it has been idle for this long.

  Clock::time_point now;
  // `step` asks for a Tick at this time.
  Clock::time_point wake_at = Clock::time_point::max();
  std::optional<Clock::time_point> saving_all_since;
  std::optional<Clock::time_point> stopping_since;
  bool has_stopped = false;

  std::string signature;
  std::optional<ServerBehaviour> server;  // This is empty while nothing can be cached.
  bool is_meeting = false;
  // The server is not the one that `server` describes, so it is met again once all is quiet.
  bool is_stale = false;
  bool has_told_of_staleness = false;
  // A meeting that fails may have emptied the slots, so the next is put off for longer each time.
  Clock::duration meeting_delay{};
  Clock::time_point next_meeting_at;
  std::vector<SlotState> slots;
  std::list<Job> jobs;  // These are in order of arrival.
  // The latest copy is last. One with no session was not saved, but the server may still have it.
  std::deque<SlotContent> copies;
  // A partial window has been restored, which the server could take from its own cache for a prompt
  // that it does not cover.
  bool has_restored_window = false;
  // A request has run that was not to be stored, so a slot whose content is in doubt may hold it.
  bool has_run_private = false;
  // Rows that the server takes from its own cache may be as doubtful as any that it has held.
  Origin worst_origin = Origin::kImported;

  // A loose request that taints its slot ended then, in whichever slot.
  Clock::time_point tainted_at;

  // This slot has run so many tokens since any other was given a request.
  uint32_t streak_slot = 0;
  uint64_t streak_tokens = 0;

  std::optional<Borrow> borrow;
  Clock::time_point last_job_at;
  // A loan has failed, or would have woken the server, so none is tried until another request has
  // come.
  bool is_loan_put_off = false;

  int searches_running = 0;
  std::optional<Clock::time_point> survey_running_since;
  Clock::time_point surveyed_at;  // The last survey that was answered began then.

  // If the server's flags are unknown, it may move runs of this many tokens, until it shows
  // otherwise.
  uint32_t min_chunk = kMinGainTokens / 2;
  bool has_moved_chunks = false;
  std::optional<double> prefill_token_seconds;
  std::map<Codec, double> restore_byte_seconds;
  Codec own_codec = Codec::kExact;  // Copies are stored with this.

  Job* find_job(RequestId id);
  // Keeps a copy, in place of those that it makes needless.
  void add_copy(SlotContent copy);
  // Keeps a copy with no session, if the content is about to be lost with no save.
  void keep_if_unsaved(SlotContent content);
  // Marks the slot as empty. It does not erase the server's slot.
  void lose_content(SlotState& slot);
};

std::vector<Action> step(SchedulerState& state, Event event, Clock::time_point now);

// These are the two halves of `step`.
void observe(SchedulerState& state, Event event, std::vector<Action>& actions);
void plan(SchedulerState& state, std::vector<Action>& actions);

}  // namespace kvtrie
