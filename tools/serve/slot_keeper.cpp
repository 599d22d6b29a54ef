#include "tools/serve/slot_keeper.h"

#include <algorithm>

#include "tools/serve/llama/slot_file.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;
using Kind = SlotRequest::Kind;

// A client may send its next turn before the end of its last has been seen here.
constexpr auto kLandingGrace = 300ms;
constexpr auto kQueueingMargin = 30ms;
constexpr auto kShortestSleep = 900ms;  // --sleep-idle-seconds counts whole seconds
constexpr auto kPatienceAtExit = 30s;
constexpr auto kRetryDelay = 2s;
constexpr int kMostFailedSaves = 3;
// On a server that is never quiet, an idle save would otherwise never end.
constexpr int kMostInterruptedSaves = 2;
// Of shared cells, so many are kept free for each reply.
constexpr uint32_t kReplyTokens = 512;
// A prompt that keeps this much of a slot is an edit, and stays in it.
constexpr double kEditShare = 0.9;
constexpr int kFirstErrorStatus = 400;
constexpr int kFirstServerErrorStatus = 500;

}  // namespace

// A turn, during which waits and coding end if its holder is abandoned.
class SlotKeeper::Shift {
 public:
  Shift(SlotKeeper& keeper, const Abandoned& is_abandoned)
      : turn_(keeper.turns_, is_abandoned), keeper_(keeper) {
    keeper.is_abandoned_ = is_abandoned;
    keeper.collect();
  }
  ~Shift() { keeper_.is_abandoned_ = {}; }
  Shift(const Shift&) = delete;
  Shift& operator=(const Shift&) = delete;

 private:
  Turns::Turn turn_;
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
  SlotFile::remove_strays(options_.slot_folder);
}

void SlotKeeper::wait(const std::function<bool()>& is_ready, Clock::time_point deadline) {
  turns_.wait(
      [&] {
        collect();
        return is_ready();
      },
      is_abandoned_, deadline);
}

void SlotKeeper::land(Flight& flight) {
  flight.has_landed = true;
  turns_.wake();
}

void SlotKeeper::collect() {
  std::erase_if(flights_, [&](const std::shared_ptr<Flight>& flight) {
    if (!flight->has_landed) return false;
    if (mover_) record(*flight, *mover_);
    last_landing_ = Clock::now();
    return true;
  });
}

void SlotKeeper::record(Flight& flight, SlotMover& mover) {
  std::vector<Slot>& slots = mover.slots();
  std::optional<uint32_t> id = flight.slot;
  if (id) slots[*id].is_busy = false;
  const bool was_refused =
      flight.status >= kFirstErrorStatus && flight.status < kFirstServerErrorStatus;
  if (flight.takes_all_slots && !was_refused) {
    id.reset();
    counters_.attempt("the slot of a request was not found", [&] {
      const std::vector<int64_t> tasks =
          mover.server().props.shows_slots ? client_.last_tasks() : std::vector<int64_t>();
      if (tasks.size() == slots.size() && flight.status != 0)
        id = static_cast<uint32_t>(std::ranges::max_element(tasks) - tasks.begin());
    });
    if (id && id != flight.slot) slots[*flight.slot].forget();
  }
  mover.hear_of_prefill(flight.counts);
  if (was_refused) return;
  if (id)
    return slots[*id].record(std::move(flight.request), flight.status, flight.counts,
                             mover.server());
  std::ranges::for_each(slots, &Slot::forget);
}

// Whatever tells one running server from another, or its adapters' scales from their last.
std::string SlotKeeper::instance_of(const ServerProps& props) const {
  std::string instance = fmt::format("{} {} {} {} {}", props.marker, props.build, props.slots,
                                     props.context_tokens, props.model_path);
  std::error_code ignored;
  if (props.marker.empty())
    instance += fmt::format(
        " {}",
        std::filesystem::last_write_time(props.model_path, ignored).time_since_epoch().count());
  for (const Adapter& adapter : has_adapters_ ? client_.adapters() : std::vector<Adapter>())
    instance += fmt::format(" {}", adapter.scale);
  return instance;
}

void SlotKeeper::follow_server() {
  const ServerProps props = client_.props();
  if (!props.is_sleeping && instance_of(props) != instance_) return start_afresh(props);
  if (!mover_ || !flights_.empty()) return;
  std::vector<Slot>& slots = mover_->slots();
  if (props.is_sleeping) {
    std::ranges::for_each(slots, &Slot::forget);
  } else if (props.shows_slots && Clock::now() > last_landing_ + kShortestSleep) {
    // A server that has slept and woken shows it only here.
    const std::vector<int64_t> tasks = client_.last_tasks();
    for (size_t id = 0; id < std::min(tasks.size(), slots.size()); ++id) {
      if (tasks[id] < 0) slots[id].forget();
    }
  }
}

void SlotKeeper::start_afresh(const ServerProps& props) {
  mover_.reset();
  wait([&] { return flights_.empty(); });
  store_.reconsider();
  has_adapters_ = false;
  instance_ = instance_of(props);
  try {
    if (props.slots == 0)
      fail(ErrorKind::kUnsupported, "{} routes to several models; give the address of one",
           options_.upstream.url());
    const std::vector<Adapter> adapters = client_.adapters();
    has_adapters_ = !adapters.empty();
    instance_ = instance_of(props);
    ServedModel model = options_.identify(props.model_path, adapters, props.context_tokens);
    // A slot may hold the rows of other adapters, and its file's size is not known in advance.
    for (uint32_t slot = 0; slot < props.slots && !has_adapters_ && !store_.is_bounded(); ++slot)
      SlotMover::rescue(client_, slot, options_.slot_folder, model, store_, counters_);
    const ServerTraits& server =
        mover_
            .emplace(ServerTraits::probe(client_, options_.slot_folder, props, std::move(model)),
                     client_, options_.slot_folder, store_, runtime_, counters_,
                     [this] { collect(); })
            .server();
    counters_.note(fmt::format("caching {} slot(s) of {}, as ggsq {}{}", props.slots,
                               server.model.identity.describe(), server.sample.version,
                               server.empties_idle_slots
                                   ? "; the server empties idle slots, which --no-cache-idle-slots "
                                     "would spare the saves for"
                                   : ""));
  } catch (const Error& error) {
    // Anything else would only fail again with this server.
    if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted ||
        error.kind() == ErrorKind::kCorrupt)
      instance_.clear();
    throw;
  }
}

void SlotKeeper::attach() {
  const Shift shift(*this, {});
  follow_server();
}

void SlotKeeper::admit(const std::shared_ptr<Flight>& flight, const LlamaClient& client,
                       const Abandoned& is_abandoned) {
  const Shift shift(*this, is_abandoned);
  client_ = client;
  if (!counters_.attempt("nothing is cached", [&] { follow_server(); })) {
    // What this request does will not be known, so all must be found out again.
    if (mover_) instance_.clear();
    mover_.reset();
  }
  if (mover_) place(*flight, *mover_);
  flight->queued_by = Clock::now() + 2 * flight->reading + kQueueingMargin;
  flights_.push_back(flight);
}

void SlotKeeper::put_away(uint32_t id, SlotMover& mover) {
  if (mover.save(id)) mover.save_boundaries(id, is_abandoned_);
}

void SlotKeeper::place(Flight& flight, SlotMover& mover) {
  const ServerTraits& server = mover.server();
  std::vector<Slot>& slots = mover.slots();
  const SlotRequest& request = flight.request;
  const bool is_steered = request.is_messages && !server.pins_messages;
  if (request.kind == Kind::kUnpinned || (is_steered && request.kind != Kind::kText)) {
    wait([&] { return std::ranges::none_of(slots, &Slot::is_busy); });
    for (uint32_t id = 0; id < slots.size(); ++id) mover.save(id);
    for (uint32_t id = 0; id < slots.size(); ++id) put_away(id, mover);
    for (uint32_t id = 0; id < slots.size(); ++id) {
      if (slots[id].misleads({}, server)) mover.erase(id);
    }
    return;
  }
  wait([&] {
    return std::ranges::all_of(flights_,
                               [&](const auto& other) {
                                 return !is_steered && other->slot && !other->takes_all_slots;
                               }) &&
           (request.slot ? !slots[*request.slot % slots.size()].is_busy
                         : !std::ranges::all_of(slots, &Slot::is_busy));
  });
  // A slot that was restored for an earlier request is idle until the server has queued that.
  if (server.empties_idle_slots && !flights_.empty())
    wait([&] { return flights_.empty(); }, flights_.back()->queued_by);
  flight.takes_all_slots = is_steered;
  const uint32_t id = request.slot ? *request.slot % server.props.slots : choose(request, mover);
  Slot& slot = slots[id];
  make_room(id, flight, mover);
  if (slot.is_unsure) mover.save(id);
  if (!slot.is_continued_by(request.tokens) || slot.misleads(request, server)) put_away(id, mover);
  if (request.reuses_cache) flight.restored = mover.restore(id, request.tokens);
  for (uint32_t other = 0; other < slots.size(); ++other) {
    if ((other == id || is_steered) && slots[other].misleads(request, server)) mover.erase(other);
  }
  mover.clear_way(id);
  slot.is_busy = true;
  slot.is_unsure = false;
  flight.slot = id;
}

uint32_t SlotKeeper::choose(const SlotRequest& request, SlotMover& mover) {
  const ServerTraits& server = mover.server();
  std::vector<Slot>& slots = mover.slots();
  const std::span<const Token> prompt = request.tokens;
  const auto is_awaited = [&](const std::shared_ptr<Flight>& other) {
    return Slot{.tokens = other->request.tokens, .request = other->request}.is_continued_by(prompt);
  };
  wait([&] { return std::ranges::none_of(flights_, is_awaited); }, Clock::now() + kLandingGrace);
  const auto best_by = [&](const auto& merit) {
    std::optional<uint32_t> best;
    for (uint32_t id = 0; id < slots.size(); ++id) {
      if (!slots[id].is_busy && (!best || merit(slots[id]) > merit(slots[*best]))) best = id;
    }
    return best.value_or(0);
  };
  // What cannot be cached stays in one slot, where the server may reuse it.
  const uint32_t spare = best_by([&](const Slot& slot) {
    return std::tuple(request.kind == Kind::kOpaque && slot.request.kind == Kind::kOpaque,
                      slot.most_tokens == 0, -slot.used.time_since_epoch());
  });
  const uint32_t best = best_by([&](const Slot& slot) {
    return std::pair(slot.supply(prompt, server), slot.is_continued_by(prompt));
  });
  const uint32_t supplied = slots[best].supply(prompt, server);
  if (slots[best].is_continued_by(prompt)) return best;
  if (supplied < slots[spare].supply(prompt, server) + kLeastGain) return spare;
  if (server.empties_idle_slots || !server.rewinds() ||
      supplied >= kEditShare * static_cast<double>(slots[best].tokens.size()))
    return best;
  // Another conversation begins alike. It keeps its slot, and the archive hands on what they share.
  return slots[best].stored_tokens + kLeastGain > supplied || mover.save(best) ? spare : best;
}

// Saves the other slots that this request may cost their state.
void SlotKeeper::make_room(uint32_t id, const Flight& flight, SlotMover& mover) {
  const ServerTraits& server = mover.server();
  std::vector<Slot>& slots = mover.slots();
  const std::span<const Token> prompt = flight.request.tokens;
  std::vector<uint32_t> others;
  uint64_t cells = prompt.size() + kReplyTokens;
  for (const std::shared_ptr<Flight>& other : flights_)
    cells += other->request.tokens.size() + kReplyTokens;
  for (uint32_t other = 0; other < slots.size(); ++other) {
    if (other == id || slots[other].is_busy) continue;
    others.push_back(other);
    cells += slots[other].most_tokens;
  }
  std::ranges::sort(others, {}, [&](uint32_t other) { return slots[other].used; });
  for (const uint32_t other : others) {
    if (server.empties_idle_slots || flight.takes_all_slots) {
      put_away(other, mover);
    } else if (server.shares_cells() && cells > server.props.context_tokens &&
               slots[other].most_tokens != 0) {
      cells -= std::min<uint64_t>(cells, slots[other].most_tokens);
      put_away(other, mover);
      mover.erase(other);
    }
  }
  // Left to choose, the server takes the slot that is most alike only if it is much alike.
  if (flight.takes_all_slots && 2 * size_t{slots[id].supply(prompt, server)} < prompt.size())
    mover.save(id);
}

void SlotKeeper::save_if_idle(const Abandoned& is_stopping) {
  try {
    const Shift shift(*this, is_stopping);
    const auto is_due = [&](const Slot& slot) {
      return !slot.is_busy && (slot.is_unsaved || (slot.lacks_boundaries && flights_.empty())) &&
             slot.failed_saves < kMostFailedSaves &&
             Clock::now() >= slot.used + options_.save_idle + slot.failed_saves * kRetryDelay;
    };
    if (!mover_ || std::ranges::any_of(flights_, [](const auto& flight) {
          return !flight->slot || flight->takes_all_slots;
        }))
      return;
    const bool may_give_way = interrupted_saves_ < kMostInterruptedSaves;
    if (std::ranges::none_of(mover_->slots(), is_due)) {
      if (!flights_.empty() || !std::exchange(may_shrink_, false)) return;
      is_abandoned_ = [&] { return is_stopping() || turns_.is_wanted(); };
      counters_.attempt("the archive was not compacted", [&] {
        if (store_.is_nearly_full()) store_.shrink(store_.open({}), 0, 0);
      });
      return;
    }
    if (!counters_.attempt("idle slots were not saved", [&] { follow_server(); }) && mover_) {
      for (Slot& slot : mover_->slots()) ++slot.failed_saves;
    }
    is_abandoned_ = [&] { return is_stopping() || (may_give_way && turns_.is_wanted()); };
    ++interrupted_saves_;
    for (uint32_t id = 0; mover_ && id < mover_->slots().size(); ++id) {
      if (!is_due(mover_->slots()[id]) || !mover_->save(id)) continue;
      may_shrink_ = true;
      // Rewinding runs tokens, which would slow the others and may empty their slots.
      if (flights_.empty()) mover_->save_boundaries(id, is_abandoned_);
    }
    interrupted_saves_ = 0;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInterrupted) throw;
  }
}

bool SlotKeeper::save_all() {
  const Shift shift(*this, {});
  if (!mover_) return true;
  const bool has_work = std::ranges::any_of(mover_->slots(), [](const Slot& slot) {
    return slot.is_unsaved || slot.lacks_boundaries || slot.least_reuse != 0;
  });
  if (!has_work) return true;
  if (!counters_.attempt("the slots were not saved", [&] { follow_server(); }) || !mover_)
    return false;
  SlotMover& mover = *mover_;
  mover.set_patience(kPatienceAtExit);
  bool saved = true;
  for (uint32_t id = 0; id < mover.slots().size(); ++id) saved = mover.save(id) && saved;
  for (uint32_t id = 0; id < mover.slots().size(); ++id) {
    mover.save_boundaries(id, {});
    if (mover.slots()[id].misleads({}, mover.server())) mover.erase(id);
  }
  return saved;
}

}  // namespace kvtrie
