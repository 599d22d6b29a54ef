#include "tools/serve/slot_keeper.h"

#include <algorithm>

#include "tools/serve/llama/slot_file.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;
using Kind = SlotRequest::Kind;

// A client may send its next turn before the proxy has seen the end of the last reply. The new turn
// waits this long for that slot, which is less than most prefills in another slot would take.
constexpr auto kFinishGrace = 300ms;
// The server is taken to queue a request within twice the time that tokenizing it took, plus this.
constexpr auto kQueueingMargin = 30ms;
// --sleep-idle-seconds counts whole seconds, so a server cannot have slept in a shorter pause.
constexpr auto kShortestSleep = 900ms;
// The last saves wait this long for another writer. systemd allows a service 90 seconds to stop.
constexpr auto kWriterTimeoutAtExit = 30s;
// Each failure delays a slot's idle save by this much more, and after three it is given up, so that
// a lasting fault does not fill the log.
constexpr auto kRetryDelay = 2s;
constexpr int kMaxFailedSaves = 3;
// An idle save gives way to requests only this many times in a row. On a server that is never
// quiet, it would otherwise never end.
constexpr int kMaxInterruptedSaves = 2;
// Where slots share their cells, this many are kept free for each reply. It is a guess at a length.
constexpr uint32_t kReplyTokens = 512;
// A prompt that keeps this share of a slot's tokens is taken for an edit of that conversation, and
// stays in its slot. This too is a rule of thumb.
constexpr double kEditShare = 0.9;
constexpr int kFirstErrorStatus = 400;
constexpr int kFirstServerErrorStatus = 500;

}  // namespace

// Holds the scheduler's lock. While it does, any wait or coding throws kInterrupted as soon as
// `is_abandoned` is true.
class SlotKeeper::LockGuard {
 public:
  LockGuard(SlotKeeper& keeper, const Abandoned& is_abandoned)
      : lock_(keeper.mutex_, is_abandoned), keeper_(keeper) {
    keeper.is_abandoned_ = is_abandoned;
    keeper.record_finished();
  }
  ~LockGuard() { keeper_.is_abandoned_ = {}; }
  LockGuard(const LockGuard&) = delete;
  LockGuard& operator=(const LockGuard&) = delete;

 private:
  FairMutex::Lock lock_;
  SlotKeeper& keeper_;
};

SlotKeeper::SlotKeeper(KeeperOptions options, SessionStore& store, Runtime& runtime,
                       Counters& counters)
    : options_(std::move(options)),
      store_(store),
      runtime_(runtime),
      counters_(counters),
      client_(options_.upstream) {
  runtime_.progress.listen({.on_advance = [this](uint64_t) {
    if (is_abandoned_ && is_abandoned_()) fail(ErrorKind::kInterrupted, "interrupted");
  }});
  SlotFile::remove_stale(options_.slot_folder);
}

void SlotKeeper::wait(const std::function<bool()>& is_ready, Clock::time_point deadline) {
  mutex_.wait(
      [&] {
        record_finished();
        return is_ready();
      },
      is_abandoned_, deadline);
}

void SlotKeeper::finish(ActiveRequest& active) {
  active.is_finished = true;
  mutex_.notify();
}

void SlotKeeper::record_finished() {
  std::erase_if(active_requests_, [&](const std::shared_ptr<ActiveRequest>& active) {
    if (!active->is_finished) return false;
    if (mover_) record(*active, *mover_);
    last_finish_ = Clock::now();
    return true;
  });
}

void SlotKeeper::record(ActiveRequest& active, SlotMover& mover) {
  std::vector<Slot>& slots = mover.slots();
  std::optional<uint32_t> id = active.slot;
  if (id) slots[*id].is_busy = false;
  const bool was_refused =
      active.status >= kFirstErrorStatus && active.status < kFirstServerErrorStatus;
  if (active.takes_all_slots && !was_refused) {
    id.reset();
    counters_.attempt("the slot of a request was not found", [&] {
      const std::vector<int64_t> tasks =
          mover.server().props.shows_slots ? client_.last_tasks() : std::vector<int64_t>();
      if (tasks.size() == slots.size() && active.status != 0)
        id = static_cast<uint32_t>(std::ranges::max_element(tasks) - tasks.begin());
    });
    if (id && id != active.slot) slots[*active.slot].mark_empty();
  }
  mover.record_prefill_rate(active.counts);
  if (was_refused) return;
  if (id)
    return slots[*id].record(std::move(active.request), active.status, active.counts,
                             mover.server());
  std::ranges::for_each(slots, &Slot::mark_empty);
}

// Returns a text that changes when another server process answers, or an adapter's scale changes.
std::string SlotKeeper::signature_of(const ServerProps& props) const {
  std::string signature = fmt::format("{} {} {} {} {}", props.marker, props.build, props.slots,
                                      props.context_tokens, props.model_path);
  std::error_code ignored;
  if (props.marker.empty())
    signature += fmt::format(
        " {}",
        std::filesystem::last_write_time(props.model_path, ignored).time_since_epoch().count());
  for (const Adapter& adapter : has_adapters_ ? client_.adapters() : std::vector<Adapter>())
    signature += fmt::format(" {}", adapter.scale);
  return signature;
}

void SlotKeeper::sync_with_server() {
  const ServerProps props = client_.props();
  if (!props.is_sleeping && signature_of(props) != server_signature_) return adopt_server(props);
  if (!mover_ || !active_requests_.empty()) return;
  std::vector<Slot>& slots = mover_->slots();
  if (props.is_sleeping) {
    std::ranges::for_each(slots, &Slot::mark_empty);
  } else if (props.shows_slots && Clock::now() > last_finish_ + kShortestSleep) {
    // A server that has slept and woken has empty slots, which only their missing tasks show.
    const std::vector<int64_t> tasks = client_.last_tasks();
    for (size_t id = 0; id < std::min(tasks.size(), slots.size()); ++id) {
      if (tasks[id] < 0) slots[id].mark_empty();
    }
  }
}

void SlotKeeper::adopt_server(const ServerProps& props) {
  mover_.reset();
  wait([&] { return active_requests_.empty(); });
  store_.reconsider();
  has_adapters_ = false;
  server_signature_ = signature_of(props);
  try {
    if (props.slots == 0)
      fail(ErrorKind::kUnsupported, "{} routes to several models; give the address of one",
           options_.upstream.url());
    const std::vector<Adapter> adapters = client_.adapters();
    has_adapters_ = !adapters.empty();
    server_signature_ = signature_of(props);
    ServedModel model = options_.identify(props.model_path, adapters, props.context_tokens);
    // A slot may hold the rows of other adapters, and its file's size is not known in advance.
    for (uint32_t slot = 0; slot < props.slots && !has_adapters_ && !store_.is_bounded(); ++slot)
      SlotMover::save_existing(client_, slot, options_.slot_folder, model, store_, counters_);
    const ServerTraits& server =
        mover_
            .emplace(ServerTraits::probe(client_, options_.slot_folder, props, std::move(model)),
                     client_, options_.slot_folder, store_, runtime_, counters_,
                     [this] { record_finished(); })
            .server();
    counters_.note(fmt::format("caching {} slot(s) of {}, as ggsq {}{}", props.slots,
                               server.model.identity.describe(), server.sample.version,
                               server.empties_idle_slots
                                   ? "; the server empties idle slots, which --no-cache-idle-slots "
                                     "would spare the saves for"
                                   : ""));
  } catch (const Error& error) {
    // These errors may pass, so the probe is repeated. Any other would recur with this server.
    if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted ||
        error.kind() == ErrorKind::kCorrupt)
      server_signature_.clear();
    throw;
  }
}

void SlotKeeper::attach() {
  const LockGuard lock(*this, {});
  sync_with_server();
}

void SlotKeeper::admit(const std::shared_ptr<ActiveRequest>& active, const LlamaClient& client,
                       const Abandoned& is_abandoned) {
  const LockGuard lock(*this, is_abandoned);
  client_ = client;
  if (!counters_.attempt("nothing is cached", [&] { sync_with_server(); })) {
    // The effect of this request on the slots will be unknown, so the server is probed again.
    if (mover_) server_signature_.clear();
    mover_.reset();
  }
  if (mover_) assign_slot(*active, *mover_);
  active->queued_by = Clock::now() + 2 * active->tokenize_time + kQueueingMargin;
  active_requests_.push_back(active);
}

void SlotKeeper::save_with_boundaries(uint32_t id, SlotMover& mover) {
  if (mover.save(id)) mover.save_boundaries(id, is_abandoned_);
}

void SlotKeeper::assign_slot(ActiveRequest& active, SlotMover& mover) {
  const ServerTraits& server = mover.server();
  std::vector<Slot>& slots = mover.slots();
  const SlotRequest& request = active.request;
  const bool server_picks_slot = request.is_messages && !server.pins_messages;
  if (request.kind == Kind::kUnpinned || (server_picks_slot && request.kind != Kind::kText)) {
    wait([&] { return std::ranges::none_of(slots, &Slot::is_busy); });
    for (uint32_t id = 0; id < slots.size(); ++id) mover.save(id);
    for (uint32_t id = 0; id < slots.size(); ++id) save_with_boundaries(id, mover);
    for (uint32_t id = 0; id < slots.size(); ++id) {
      if (slots[id].must_be_erased_for({}, server)) mover.erase(id);
    }
    return;
  }
  wait([&] {
    return std::ranges::all_of(active_requests_,
                               [&](const auto& other) {
                                 return !server_picks_slot && other->slot &&
                                        !other->takes_all_slots;
                               }) &&
           (request.slot ? !slots[*request.slot % slots.size()].is_busy
                         : !std::ranges::all_of(slots, &Slot::is_busy));
  });
  // A slot that was restored for an earlier request counts as idle, and so could be emptied, until
  // the server has queued that request.
  if (server.empties_idle_slots && !active_requests_.empty())
    wait([&] { return active_requests_.empty(); }, active_requests_.back()->queued_by);
  active.takes_all_slots = server_picks_slot;
  const uint32_t id =
      request.slot ? *request.slot % server.props.slots : choose_slot(request, mover);
  Slot& slot = slots[id];
  save_displaced_slots(id, active, mover);
  if (slot.may_be_empty) mover.save(id);
  if (!slot.is_continued_by(request.tokens) || slot.must_be_erased_for(request, server))
    save_with_boundaries(id, mover);
  if (request.reuses_cache) active.restored = mover.restore(id, request.tokens);
  for (uint32_t other = 0; other < slots.size(); ++other) {
    if ((other == id || server_picks_slot) && slots[other].must_be_erased_for(request, server))
      mover.erase(other);
  }
  mover.save_other_idle_slots(id);
  slot.is_busy = true;
  slot.may_be_empty = false;
  active.slot = id;
}

uint32_t SlotKeeper::choose_slot(const SlotRequest& request, SlotMover& mover) {
  const ServerTraits& server = mover.server();
  std::vector<Slot>& slots = mover.slots();
  const std::span<const Token> prompt = request.tokens;
  const auto is_awaited = [&](const std::shared_ptr<ActiveRequest>& other) {
    return Slot{.tokens = other->request.tokens, .request = other->request}.is_continued_by(prompt);
  };
  wait([&] { return std::ranges::none_of(active_requests_, is_awaited); },
       Clock::now() + kFinishGrace);
  const auto best_by = [&](const auto& score) {
    std::optional<uint32_t> best;
    for (uint32_t id = 0; id < slots.size(); ++id) {
      if (!slots[id].is_busy && (!best || score(slots[id]) > score(slots[*best]))) best = id;
    }
    return best.value_or(0);
  };
  // The spare slot is an empty one, or else the least recently used. But requests that cannot be
  // cached keep to one slot, where the server may reuse their rows.
  const uint32_t spare = best_by([&](const Slot& slot) {
    return std::tuple(request.kind == Kind::kOpaque && slot.request.kind == Kind::kOpaque,
                      slot.max_tokens == 0, -slot.used.time_since_epoch());
  });
  const uint32_t best = best_by([&](const Slot& slot) {
    return std::pair(slot.reusable_tokens(prompt, server), slot.is_continued_by(prompt));
  });
  const uint32_t reusable = slots[best].reusable_tokens(prompt, server);
  if (slots[best].is_continued_by(prompt)) return best;
  if (reusable < slots[spare].reusable_tokens(prompt, server) + kMinGainTokens) return spare;
  if (server.empties_idle_slots || !server.rewinds() ||
      reusable >= kEditShare * static_cast<double>(slots[best].tokens.size()))
    return best;
  // Another conversation begins alike. It keeps its slot, and the archive hands on what they share.
  return slots[best].stored_tokens + kMinGainTokens > reusable || mover.save(best) ? spare : best;
}

void SlotKeeper::save_displaced_slots(uint32_t id, const ActiveRequest& active, SlotMover& mover) {
  const ServerTraits& server = mover.server();
  std::vector<Slot>& slots = mover.slots();
  const std::span<const Token> prompt = active.request.tokens;
  std::vector<uint32_t> others;
  uint64_t cells = prompt.size() + kReplyTokens;
  for (const std::shared_ptr<ActiveRequest>& other : active_requests_)
    cells += other->request.tokens.size() + kReplyTokens;
  for (uint32_t other = 0; other < slots.size(); ++other) {
    if (other == id || slots[other].is_busy) continue;
    others.push_back(other);
    cells += slots[other].max_tokens;
  }
  std::ranges::sort(others, {}, [&](uint32_t other) { return slots[other].used; });
  for (const uint32_t other : others) {
    if (server.empties_idle_slots || active.takes_all_slots) {
      save_with_boundaries(other, mover);
    } else if (server.shares_cells() && cells > server.props.context_tokens &&
               slots[other].max_tokens != 0) {
      cells -= std::min<uint64_t>(cells, slots[other].max_tokens);
      save_with_boundaries(other, mover);
      mover.erase(other);
    }
  }
  // When the server chooses, it takes the most similar slot only if that is similar enough. With
  // under half of the prompt in it, this slot may be passed over and emptied.
  if (active.takes_all_slots &&
      2 * size_t{slots[id].reusable_tokens(prompt, server)} < prompt.size())
    mover.save(id);
}

void SlotKeeper::save_if_idle(const Abandoned& is_stopping) {
  try {
    const LockGuard lock(*this, is_stopping);
    const auto is_due = [&](const Slot& slot) {
      return !slot.is_busy &&
             (slot.is_unsaved || (slot.lacks_boundaries && active_requests_.empty())) &&
             slot.failed_saves < kMaxFailedSaves &&
             Clock::now() >= slot.used + options_.save_idle + slot.failed_saves * kRetryDelay;
    };
    if (!mover_ || std::ranges::any_of(active_requests_, [](const auto& active) {
          return !active->slot || active->takes_all_slots;
        }))
      return;
    const bool may_yield = interrupted_saves_ < kMaxInterruptedSaves;
    if (std::ranges::none_of(mover_->slots(), is_due)) {
      if (!active_requests_.empty() || !std::exchange(may_shrink_, false)) return;
      is_abandoned_ = [&] { return is_stopping() || mutex_.has_waiters(); };
      counters_.attempt("the archive was not compacted", [&] {
        if (store_.is_nearly_full()) store_.shrink(store_.open({}), 0, 0);
      });
      return;
    }
    if (!counters_.attempt("idle slots were not saved", [&] { sync_with_server(); }) && mover_) {
      for (Slot& slot : mover_->slots()) ++slot.failed_saves;
    }
    is_abandoned_ = [&] { return is_stopping() || (may_yield && mutex_.has_waiters()); };
    ++interrupted_saves_;
    for (uint32_t id = 0; mover_ && id < mover_->slots().size(); ++id) {
      if (!is_due(mover_->slots()[id]) || !mover_->save(id)) continue;
      may_shrink_ = true;
      // Rewinding runs tokens, which would slow the others and may empty their slots.
      if (active_requests_.empty()) mover_->save_boundaries(id, is_abandoned_);
    }
    interrupted_saves_ = 0;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInterrupted) throw;
  }
}

bool SlotKeeper::save_all() {
  const LockGuard lock(*this, {});
  if (!mover_) return true;
  const bool has_work = std::ranges::any_of(mover_->slots(), [](const Slot& slot) {
    return slot.is_unsaved || slot.lacks_boundaries || slot.min_reuse != 0;
  });
  if (!has_work) return true;
  if (!counters_.attempt("the slots were not saved", [&] { sync_with_server(); }) || !mover_)
    return false;
  SlotMover& mover = *mover_;
  mover.set_writer_timeout(kWriterTimeoutAtExit);
  bool saved = true;
  for (uint32_t id = 0; id < mover.slots().size(); ++id) saved = mover.save(id) && saved;
  for (uint32_t id = 0; id < mover.slots().size(); ++id) {
    mover.save_boundaries(id, {});
    if (mover.slots()[id].must_be_erased_for({}, mover.server())) mover.erase(id);
  }
  return saved;
}

}  // namespace kvtrie
