#include <algorithm>
#include <numeric>

#include "tools/serve/scheduler/choice.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;
using Kind = SlotRequest::Kind;

// A slot that the server has taken is asked about this often, and more often if a request waits.
constexpr Clock::duration kSurveyInterval = 250ms;
constexpr Clock::duration kUrgentSurveyInterval = 20ms;
// Each failure delays a slot's idle save by this much more, and after three it is given up, so that
// a lasting fault does not fill the log.
constexpr auto kRetryDelay = 2s;
constexpr int kMaxFailedSaves = 3;
// Where slots share their cells, this many are kept free for each reply. It is a guess at a length.
constexpr uint32_t kReplyTokens = 512;
// The ring of a sliding window has room for this many tokens beside each slot's window. That is a
// batch, by default.
constexpr uint32_t kSpareRingCells = 512;
// Estimates are rough, so a restore must lose by this much to be passed up.
constexpr double kToleranceSeconds = 0.2;
// Only a restore can correct its estimate, so each that is passed up lowers it by this factor.
constexpr double kEstimateDecay = 0.7;

// A slot is lent once the server has been idle for as long as before a save, but within these
// bounds.
constexpr Clock::duration kShortestLoanDelay = 200ms;
constexpr Clock::duration kLongestLoanDelay = 10s;

// The functions whose names begin with `ensure` return true if their condition holds. If it does
// not, they start what will bring it about, and a later step asks again.
class Planner {
 public:
  Planner(SchedulerState& state, std::vector<Action>& actions)
      : state_(state), slots_(state.slots), actions_(actions) {}

  void run() {
    if (state_.is_meeting || state_.has_stopped) return;
    if (!ensure_no_loan()) return;
    if (state_.stopping_since) return plan_stop();
    plan_saving_all();
    if (!ensure_server_is_known()) return;
    // A request that is sent or restored may free the way for an earlier one.
    for (size_t count = SIZE_MAX; std::exchange(count, actions_.size()) != actions_.size();) {
      for (Job& job : state_.jobs) {
        if (job.phase == Job::Phase::kWaiting) advance(job);
      }
    }
    if (!state_.server) return;
    plan_surveys();
    plan_idle_saves();
    plan_loan();
  }

 private:
  const ServerBehaviour& server() const { return *state_.server; }

  template <class Test>
  bool any_job(const Test& test) const {
    return std::ranges::any_of(state_.jobs, test);
  }
  bool has_job_in(Job::Phase phase) const {
    return any_job([&](const Job& job) { return job.phase == phase; });
  }
  bool is_acting() const {
    return state_.survey_running_since || state_.searches_running != 0 ||
           std::ranges::any_of(slots_, [](const SlotState& slot) { return slot.move.has_value(); });
  }
  bool has_reached(Clock::time_point time) {
    if (state_.now < time) state_.wake_at = std::min(state_.wake_at, time);
    return state_.now >= time;
  }

  bool ensure_server_is_known() {
    const bool has_other_signature =
        state_.now >= state_.next_meeting_at && any_job([&](const Job& job) {
          const std::string& signature = job.arrival.signature;
          return job.phase == Job::Phase::kWaiting && !job.has_met_server && !signature.empty() &&
                 signature != state_.signature;
        });
    if (!has_other_signature && !state_.is_stale) return true;
    if (!has_job_in(Job::Phase::kWaiting)) return false;
    if (has_job_in(Job::Phase::kRunning)) {
      // Meeting a server empties its slots, so until it is quiet, requests pass uncached.
      state_.is_stale = true;
      if (!std::exchange(state_.has_told_of_staleness, true))
        actions_.emplace_back(Log{
            .line = "the server has changed, so nothing is cached until a request finds it idle"});
      for (Job& job : state_.jobs) {
        if (job.phase == Job::Phase::kWaiting && !must_be_isolated(job))
          send(job, std::nullopt, false);
      }
    } else if (!is_acting()) {
      std::erase_if(state_.jobs, [](const Job& job) { return job.phase == Job::Phase::kEnded; });
      state_.is_meeting = true;
      actions_.emplace_back(Meet{.known_signature = state_.is_stale ? "" : state_.signature});
    }
    return false;
  }

  static bool must_be_isolated(const Job& job) {
    return job.request().key_tag != 0 && job.request().has_prompt;
  }

  bool awaits_other_key(const Job& job) const {
    return any_job([&](const Job& other) {
      const bool goes_first = other.phase == Job::Phase::kWaiting && other.awaits_whole_server &&
                              other.arrived_at < job.arrived_at;
      return other.request().key_tag != job.request().key_tag &&
             (other.is_unplaced() || goes_first);
    });
  }

  void advance(Job& job) {
    if (!state_.server) {
      send(job, std::nullopt, false);
      std::get<Dispatch>(actions_.back()).is_refused = must_be_isolated(job);
      return;
    }
    if (job.slot && !slots_[*job.slot].restoring.empty() &&
        slots_[*job.slot].restoring_for == job.arrival.id)
      return;
    // The request that goes first may need the very slot that was being prepared for this one.
    if (awaits_other_key(job)) {
      job.restored.reset();
      return reserve(job, std::nullopt);
    }
    // A survey may have shown that the server took the slot that was prepared.
    if (job.restored && (slots_[*job.slot].is_taken || slots_[*job.slot].content.tokens.empty()))
      job.restored.reset();
    if (must_go_loose(job)) return advance_loose(job);
    if (!ensure_survey_for(job)) return;
    if (job.restored) return advance_in_slot(job, {.slot = *job.slot});
    std::optional<Choice> choice = choose(state_, job);
    while (choice && choice->restore && !is_worth_restoring(job, *choice))
      choice = choose(state_, job);
    reserve(job, choice ? std::optional(choice->slot) : std::nullopt);
    if (!choice || !ensure_sources_are_known(job, *choice)) return;
    if (choice->lost_copy != nullptr && slots_.size() > 1) return advance_loose(job);
    advance_in_slot(job, *choice);
  }

  bool must_go_loose(const Job& job) const {
    const SlotRequest& request = job.request();
    if (slots_.size() == 1) return false;
    if (request.kind == Kind::kOther) return true;
    if (request.slot) return false;
    // The server's own cache serves an opaque request, if a survey can then tell where that went.
    if (request.kind == Kind::kOpaque)
      return ignores_pin(job) || (server().shows_slots && !server().has_adapters);
    // With no surveys, any slot may be running a loose request, and a pinned one would wait for it.
    return !server().shows_slots && any_job([](const Job& other) {
      return other.is_unplaced() && other.request().kind != Kind::kText;
    });
  }

  bool ignores_pin(const Job& job) const {
    return job.request().is_messages && !server().pins_messages;
  }

  void reserve(Job& job, std::optional<uint32_t> id) {
    if (job.slot) slots_[*job.slot].owner.reset();
    job.slot = id;
    if (id) slots_[*id].owner = job.arrival.id;
  }

  bool is_worth_restoring(Job& job, const Choice& choice) {
    const Offer& offer = *choice.restore;
    const auto rate = state_.restore_byte_seconds.find(offer.codec);
    if (rate == state_.restore_byte_seconds.end() || !state_.prefill_token_seconds) return true;
    const double restoring = rate->second * static_cast<double>(offer.file_bytes);
    const double prefilling = *state_.prefill_token_seconds * (offer.tokens - choice.live_tokens);
    if (restoring < prefilling + kToleranceSeconds) return true;
    rate->second *= kEstimateDecay;
    actions_.emplace_back(
        Log{.line = fmt::format(
                "'{}' is not restored: that would take about {:.1f} s, and the prefill {:.1f} s",
                offer.session, restoring, prefilling)});
    job.passed_over.push_back(offer.session);
    return false;
  }

  // A save shows a slot's checkpoints, tells whether it still holds anything, and makes a copy that
  // another slot can take. The archive is searched only if it could add to what the slots hold.
  bool ensure_sources_are_known(Job& job, const Choice& choice) {
    const SlotRequest& request = job.request();
    if (request.kind != Kind::kText || !request.reuses_cache) return true;
    const uint32_t known = choice.restore ? choice.restore->tokens : choice.live_tokens;
    bool are_known = true;
    for (uint32_t id = 0; id < slots_.size(); ++id) {
      const SlotContent& content = as_seen_by(slots_[id].content, job);
      const uint32_t likely = content.likely_reuse(request.tokens, server());
      const bool may_give_more = likely >= known + kMinGainTokens &&
                                 (server().saves_checkpoints || !is_free_for(slots_[id], job));
      const bool may_give_less = content.may_be_empty && likely >= kMinGainTokens;
      if ((may_give_more || may_give_less) && content.is_unsaved && slots_[id].restoring.empty() &&
          !slots_[id].is_running && !slots_[id].is_taken)
        are_known = ensure_saved(id, job.arrived_at) && are_known;
    }
    const uint32_t least = choice.longest_prefix + kMinGainTokens;
    const bool has_searched =
        job.search == Job::Search::kDone && (job.offer || job.searched_from <= least);
    if (least >= request.tokens.size() || has_searched) return are_known;
    if (std::exchange(job.search, Job::Search::kRunning) != Job::Search::kRunning) {
      job.searched_from = least;
      ++state_.searches_running;
      actions_.emplace_back(
          Find{.id = job.arrival.id, .request = job.arrival.request, .least_tokens = least});
    }
    return false;
  }

  void advance_in_slot(Job& job, const Choice& choice) {
    const uint32_t id = choice.slot;
    SlotState& slot = slots_[id];
    const std::span<const Token> prompt = job.request().tokens;
    if (slot.move == Move::Kind::kSave ||
        (slot.move == Move::Kind::kSaveBoundaries && slot.content.is_continued_by(prompt)))
      hurry(id);
    if (slot.move) return;
    const bool must_erase = slot.content.must_be_erased_for(prompt, server());
    const bool loses_content = choice.restore || must_erase || slot.is_foreign_to(job) ||
                               !slot.content.is_continued_by(prompt) ||
                               !job.request().may_be_stored;
    if (loses_content &&
        (!ensure_saved(id, job.arrived_at) || !ensure_boundaries(id, job.arrived_at)))
      return;
    if (!ensure_cells(job, !choice.restore && wants_whole_ring(job, id)) ||
        !ensure_others_may_be_emptied(id, job.arrived_at, !job.restored))
      return;
    if (slot.is_foreign_to(job)) return start(Move::Kind::kErase, id, true);
    if (choice.restore) return restore(job, choice);
    if (must_erase) return start(Move::Kind::kErase, id, true);
    if (slots_.size() > 1 && ignores_pin(job)) return advance_loose(job);
    job.expected_prefix = slot.content.common_tokens(prompt);
    if (job.request().reuses_cache) job.expected_chunks = chunks_in(state_, slot.content, job);
    job.relies_on_slot = job.expected_prefix >= kMinGainTokens;
    if (!loses_content && !slot.content.session.empty())
      actions_.emplace_back(NoteUse{.session = slot.content.session});
    if (loses_content && !(slot.content.is_private && slot.content.is_continued_by(prompt)))
      state_.keep_if_unsaved(slot.content);
    state_.streak_tokens = streak_after(job, id);
    state_.streak_slot = id;
    // A server with one slot needs no pin, and without one it also searches its own cache.
    const bool consults_cache = job.request().kind != Kind::kText || choice.lost_copy != nullptr;
    send(job, id, slots_.size() > 1 || !consults_cache);
  }

  void restore(Job& job, const Choice& choice) {
    const uint32_t id = choice.slot;
    start(Move::Kind::kRestore, id, true);
    Move& move = std::get<Move>(actions_.back());
    move.session = slots_[id].restoring = choice.restore->session;
    slots_[id].restoring_for = job.arrival.id;
    slots_[id].key_tag = job.request().key_tag;
    move.request = job.arrival.request;
    if (choice.copy != nullptr) move.copy = *choice.copy;
    move.keeps_all_tokens = choice.copy != nullptr && choice.keeps_all_tokens;
    move.lacks_cells = job.lacks_cells;
    note_task_started(id);
  }

  // The server may give a loose request any idle slot, so all are saved first.
  void advance_loose(Job& job) {
    if (!job.restored) reserve(job, std::nullopt);
    job.awaits_whole_server = job.request().key_tag != 0;
    if (job.request().kind != Kind::kOther && !ensure_survey_for(job)) return;
    bool is_ready = true;
    for (uint32_t id = 0; id < slots_.size(); ++id) {
      SlotState& slot = slots_[id];
      // The end of an erase would clear the tag that this request is about to leave on the slot.
      if (job.awaits_whole_server && slot.move == Move::Kind::kErase) is_ready = false;
      if (slot.is_running || slot.is_taken) {
        is_ready = is_ready && !slot.is_foreign_to(job);
        continue;
      }
      const Job* const owner = slot.owner ? state_.find_job(*slot.owner) : nullptr;
      const bool must_erase = slot.is_foreign_to(job) ||
                              slot.content.must_be_erased_for(job.request().tokens, server());
      // On a busy server the slots are never all saved at once, so later work is not waited for.
      const bool is_later =
          slot.used_at > job.arrived_at || (owner != nullptr && owner->arrived_at > job.arrived_at);
      if (is_later && !must_erase && !server().has_adapters && job.request().may_be_stored)
        continue;
      const bool awaits_owner =
          owner != nullptr && owner->arrived_at < job.arrived_at && owner->restored;
      const bool is_saved = !awaits_owner && ensure_saved(id, job.arrived_at) &&
                            (job.restored || ensure_boundaries(id, job.arrived_at));
      if (is_saved && must_erase) start(Move::Kind::kErase, id, true);
      is_ready = is_ready && is_saved && !must_erase;
    }
    if (!is_ready || !ensure_others_may_be_emptied(std::nullopt, job.arrived_at, false)) return;
    // Only a survey from before the request can show which slot it changes.
    const bool lacks_tasks = std::ranges::any_of(
        slots_, [&](const SlotState& slot) { return slot.is_idle() && !slot.task; });
    if (server().shows_slots && lacks_tasks &&
        (state_.surveyed_at < job.arrived_at || is_own_slot_unsurveyed(job)))
      return start_survey();
    job.relies_on_slot = true;
    send(job, std::nullopt, false);
  }

  bool is_own_slot_unsurveyed(const Job& job) const {
    return job.slot && slots_[*job.slot].changed_at > state_.surveyed_at;
  }

  void send(Job& job, std::optional<uint32_t> id, bool pins) {
    reserve(job, id);
    job.phase = Job::Phase::kRunning;
    job.queued_by = state_.now + job.arrival.queueing_time;
    if (id) {
      slots_[*id].is_running = true;
      slots_[*id].task.reset();
      slots_[*id].content.may_be_empty = false;
    }
    for (uint32_t any = 0; any < slots_.size(); ++any) {
      if (id.value_or(any) == any) slots_[any].key_tag = job.request().key_tag;
    }
    state_.has_run_private = state_.has_run_private || !job.request().may_be_stored;
    // A loose request is likely to take the slot that it continues, which then is not emptied.
    std::optional<uint32_t> likely = id;
    for (uint32_t other = 0; !likely && other < slots_.size(); ++other) {
      if (slots_[other].content.common_tokens(job.request().tokens) >= kMinGainTokens)
        likely = other;
    }
    if (state_.server) note_task_started(likely);
    actions_.emplace_back(
        Dispatch{.id = job.arrival.id, .slot = id, .pins = pins, .restored = job.restored});
  }

  void start(Move::Kind kind, uint32_t id, bool is_urgent) {
    slots_[id].move = kind;
    slots_[id].is_move_urgent = is_urgent;
    slots_[id].may_get_loose_job = any_job(&Job::is_unplaced);
    actions_.emplace_back(
        Move{.kind = kind, .slot = id, .content = slots_[id].content, .is_urgent = is_urgent});
  }

  void hurry(uint32_t id) {
    if (!std::exchange(slots_[id].is_move_urgent, true))
      actions_.emplace_back(Interrupt{.slot = id});
  }

  // Any slot may be holding the rows of such a loose request.
  bool are_saves_unsafe() const {
    return any_job([&](const Job& job) { return job.is_unplaced() && job.taints_slot(server()); });
  }

  bool needs_save(const SlotState& slot) const {
    return slot.content.is_unsaved && slot.content.max_tokens >= kMinGainTokens &&
           !are_saves_unsafe();
  }

  // A save that has failed `since` then is not tried again.
  bool ensure_saved(uint32_t id, Clock::time_point since) {
    const SlotState& slot = slots_[id];
    if (slot.move == Move::Kind::kSave && has_job_in(Job::Phase::kWaiting)) hurry(id);
    if (slot.move) return false;
    if (!needs_save(slot) || (slot.failed_saves != 0 && slot.save_failed_at > since)) return true;
    start(Move::Kind::kSave, id, !state_.stopping_since);
    return false;
  }

  bool ensure_boundaries(uint32_t id, Clock::time_point since, bool is_urgent = true) {
    const SlotState& slot = slots_[id];
    if (!slot.content.lacks_boundaries || slot.content.is_unsaved || are_saves_unsafe())
      return true;
    if (slot.move || !ensure_idle_slots_are_saved(id, since)) return false;
    start(Move::Kind::kSaveBoundaries, id, is_urgent);
    note_task_started(id);
    return false;
  }

  // Some servers empty their idle slots whenever anything starts to run. On those, the other slots
  // must be saved first, and none may be waiting for a request that relies on it.
  bool ensure_idle_slots_are_saved(std::optional<uint32_t> except, Clock::time_point since) {
    if (!server().empties_idle_slots) return true;
    bool are_saved = true;
    for (uint32_t id = 0; id < slots_.size(); ++id) {
      if (id != except && !slots_[id].is_running && !slots_[id].is_taken)
        are_saved = ensure_saved(id, since) && are_saved;
    }
    for (const Job& job : state_.jobs) {
      if (job.phase == Job::Phase::kWaiting && job.restored && except && job.slot != except)
        return false;
      if (job.phase == Job::Phase::kRunning && job.relies_on_slot && !has_reached(job.queued_by))
        return false;
    }
    return are_saved;
  }

  bool ensure_others_may_be_emptied(std::optional<uint32_t> except, Clock::time_point since,
                                    bool saves_boundaries) {
    if (!ensure_idle_slots_are_saved(except, since)) return false;
    for (uint32_t id = 0; id < slots_.size() && server().empties_idle_slots && saves_boundaries;
         ++id) {
      if (id != except && slots_[id].is_idle() && !ensure_boundaries(id, since)) return false;
    }
    return true;
  }

  void note_task_started(std::optional<uint32_t> in_slot) {
    for (uint32_t id = 0; id < slots_.size() && server().empties_idle_slots; ++id) {
      if (id == in_slot || slots_[id].move) continue;
      if (slots_[id].is_idle()) {
        state_.lose_content(slots_[id]);
      } else {
        slots_[id].content.may_be_empty = true;  // Its request may end just before.
      }
    }
  }

  // Returns how many tokens the slot will have run since any other ran, if it runs this job.
  uint64_t streak_after(const Job& job, uint32_t id) const {
    const std::span<const Token> prompt = job.request().tokens;
    const uint64_t before = state_.streak_slot == id ? state_.streak_tokens : 0;
    return before + prompt.size() - slots_[id].content.sure_reuse(prompt, server());
  }

  // Slots that share their cells also share the ring of a sliding window. Alone, the server empties
  // its idle slots, so that one which runs for long gets the whole ring, and can be rewound
  // further.
  bool wants_whole_ring(const Job& job, uint32_t id) const {
    return !server().rewinds && !server().is_recurrent && streak_after(job, id) > kSpareRingCells;
  }

  // When the shared cells run out, the server empties idle slots, so those are saved first. If no
  // survey would show which it has emptied, or a restore needs their cells, they are erased here.
  bool ensure_cells(const Job& job, bool wants_all) {
    if (server().shared_cells == 0 || server().empties_idle_slots) return true;
    std::vector<uint32_t> others;
    uint64_t cells = 0;
    for (const Job& any : state_.jobs) {
      if (&any == &job || any.phase == Job::Phase::kRunning)
        cells += any.request().tokens.size() + kReplyTokens;
    }
    for (uint32_t id = 0; id < slots_.size(); ++id) {
      const SlotState& slot = slots_[id];
      if (slot.owner || slot.is_taken || slot.content.max_tokens == 0) continue;
      others.push_back(id);
      cells += slot.content.max_tokens;
    }
    std::ranges::sort(others, {}, [&](uint32_t id) { return slots_[id].used_at; });
    const bool lacks_cells = wants_all || (job.lacks_cells && !job.restored);
    const bool erases = lacks_cells || !server().shows_tokens;
    bool has_cells = true;
    for (const uint32_t id : others) {
      if (cells <= server().shared_cells && !lacks_cells) break;
      if (erases) cells -= slots_[id].content.max_tokens;
      const bool is_saved =
          ensure_saved(id, job.arrived_at) && ensure_boundaries(id, job.arrived_at);
      if (is_saved && erases) start(Move::Kind::kErase, id, true);
      has_cells = has_cells && is_saved && !erases;
    }
    return has_cells;
  }

  bool has_loose_request() const {
    return any_job(
        [](const Job& job) { return job.is_unplaced() && job.phase == Job::Phase::kRunning; });
  }

  bool has_doubts() const {
    return server().shows_slots && (any_job([](const Job& job) { return job.is_unplaced(); }) ||
                                    std::ranges::any_of(slots_, [](const SlotState& slot) {
                                      return slot.is_taken || (slot.is_doubtful && slot.is_idle());
                                    }));
  }

  void start_survey() {
    if (state_.survey_running_since) return;
    state_.survey_running_since = state_.now;
    actions_.emplace_back(Survey{});
  }

  // The survey must begin after the job's arrival, and after the server has queued the loose
  // requests that were sent before that.
  bool ensure_survey_for(const Job& job) {
    if (!has_doubts()) return true;
    Clock::time_point time = job.arrived_at;
    for (const Job& other : state_.jobs) {
      if (other.is_unplaced() && other.arrived_at < job.arrived_at)
        time = std::max(time, other.queued_by);
    }
    // The server gives a slot that has just ended to a loose request that it has put off.
    if (has_loose_request()) {
      for (const SlotState& slot : slots_) time = std::max(time, slot.used_at);
    }
    if (state_.surveyed_at >= time) return true;
    if (has_reached(time)) start_survey();
    return false;
  }

  void plan_surveys() {
    if (!has_doubts()) return;
    const bool is_urgent = has_job_in(Job::Phase::kWaiting) || has_job_in(Job::Phase::kEnded);
    if (has_reached(state_.surveyed_at + (is_urgent ? kUrgentSurveyInterval : kSurveyInterval)))
      start_survey();
  }

  void plan_idle_saves() {
    for (uint32_t id = 0; id < slots_.size(); ++id) {
      const SlotState& slot = slots_[id];
      const bool is_unsaved = needs_save(slot) && slot.failed_saves < kMaxFailedSaves;
      // Rewinding runs tokens, which would slow the others and may empty their slots.
      const bool may_rewind =
          slot.content.lacks_boundaries && !slot.content.is_unsaved && state_.jobs.empty();
      const Clock::time_point due = std::max(slot.used_at + state_.save_idle,
                                             slot.save_failed_at + slot.failed_saves * kRetryDelay);
      if (!slot.is_idle() || slot.owner || !(is_unsaved || may_rewind) || !has_reached(due))
        continue;
      if (has_doubts() && has_loose_request() && state_.surveyed_at < slot.used_at) continue;
      if (is_unsaved) {
        start(Move::Kind::kSave, id, false);
      } else {
        ensure_boundaries(id, slot.used_at, false);
      }
    }
  }

  void plan_saving_all() {
    if (!state_.saving_all_since) return;
    const Clock::time_point since = *state_.saving_all_since;
    const bool is_known = state_.server && !state_.is_stale;
    if (is_known && has_doubts() && state_.surveyed_at < since) return start_survey();
    bool is_done = true;
    for (uint32_t id = 0; is_known && id < slots_.size(); ++id) {
      const SlotState& slot = slots_[id];
      if (slot.is_running || slot.is_taken || slot.owner || slot.used_at > since) continue;
      is_done = ensure_saved(id, since) &&
                (!state_.jobs.empty() || ensure_boundaries(id, since, false)) && is_done;
    }
    if (!is_done) return;
    state_.saving_all_since.reset();
    state_.is_loan_put_off = true;
    actions_.emplace_back(SavedAll());
  }

  bool ensure_no_loan() {
    const auto lent = std::ranges::find(slots_, Move::Kind::kLend, &SlotState::move);
    if (lent == slots_.end()) return true;
    if (!state_.jobs.empty() || state_.saving_all_since || state_.stopping_since)
      hurry(static_cast<uint32_t>(lent - slots_.begin()));
    return false;
  }

  // An empty slot is lent first, and else the one that has been idle the longest.
  void plan_loan() {
    if (!state_.borrow || state_.is_loan_put_off || !state_.jobs.empty() || is_acting() ||
        has_doubts() ||
        !has_reached(state_.last_job_at +
                     std::clamp(state_.save_idle, kShortestLoanDelay, kLongestLoanDelay)))
      return;
    std::vector<uint32_t> order(slots_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](uint32_t id) {
      return std::pair(slots_[id].content.max_tokens != 0, slots_[id].used_at);
    });
    uint64_t cells = state_.borrow->tokens;
    for (const uint32_t id : order) {
      if (!ensure_saved(id, slots_[id].used_at) ||
          !ensure_boundaries(id, slots_[id].used_at, false))
        return;
      cells += id != order.front() ? slots_[id].content.max_tokens : 0;
    }
    // Slots that share their cells also share the ring of a sliding window, of which a trial needs
    // all.
    const bool lacks_cells =
        server().shared_cells != 0 &&
        (cells > server().shared_cells || (!server().rewinds && !server().is_recurrent));
    // A slot whose save has failed must not be lost.
    const auto is_unsaved = [&](uint32_t id) { return needs_save(slots_[id]); };
    if (lacks_cells || server().empties_idle_slots ? std::ranges::any_of(order, is_unsaved)
                                                   : is_unsaved(order.front()))
      return;
    for (const uint32_t id : std::span(order).subspan(1)) {
      if (lacks_cells && slots_[id].content.max_tokens != 0)
        return start(Move::Kind::kErase, id, false);
    }
    state_.borrow.reset();
    start(Move::Kind::kLend, order.front(), false);
    note_task_started(order.front());
  }

  void plan_stop() {
    const Clock::time_point since = *state_.stopping_since;
    const bool is_known = state_.server && !state_.is_stale;
    if (is_known && has_doubts() && state_.surveyed_at < since) return start_survey();
    const auto for_each_slot = [&](const auto& work) {
      for (uint32_t id = 0; is_known && id < slots_.size(); ++id) {
        if (slots_[id].is_idle()) work(id);
      }
      return is_acting();
    };
    if (for_each_slot([&](uint32_t id) { ensure_saved(id, since); })) return;
    if (for_each_slot([&](uint32_t id) { ensure_boundaries(id, since, false); })) return;
    // The server may live on with no proxy.
    const auto erase_if_partial = [&](uint32_t id) {
      const SlotContent& content = slots_[id].content;
      const bool is_unknown = content.tokens.empty() && content.request;
      if (content.is_private || (is_unknown && !content.request->may_be_stored) ||
          content.must_be_erased_for({}, server()))
        start(Move::Kind::kErase, id, false);
    };
    if (for_each_slot(erase_if_partial)) return;
    const bool has_unsaved = std::ranges::any_of(
        slots_, [&](const SlotState& slot) { return !slot.is_taken && needs_save(slot); });
    state_.has_stopped = true;
    actions_.emplace_back(Stopped{.has_saved_all = !is_known || !has_unsaved});
  }

  SchedulerState& state_;
  std::vector<SlotState>& slots_;
  std::vector<Action>& actions_;
};

}  // namespace

void plan(SchedulerState& state, std::vector<Action>& actions) { Planner(state, actions).run(); }

}  // namespace kvtrie
