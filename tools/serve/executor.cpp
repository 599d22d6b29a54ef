#include "tools/serve/executor.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

// A waiting request notices within this time that its client has left.
constexpr auto kWatchInterval = 20ms;
// At the end the server is checked this often, and is given this long. systemd allows 90 seconds.
constexpr auto kCheckInterval = 1s;
constexpr auto kStopTimeout = 60s;

}  // namespace

Executor::Executor(Backend& backend, SchedulerState initial, Counters& counters)
    : backend_(backend),
      counters_(counters),
      state_(std::move(initial)),
      timer_(std::bind_front(&Executor::keep_time, this)) {}

Executor::~Executor() {
  gives_up_ = true;
  timer_ = {};
  {
    const std::scoped_lock lock(mutex_);
    state_.has_stopped = true;
  }
  tasks_.join();
}

Dispatch Executor::admit(Arrived arrival, const Abandoned& is_abandoned) {
  std::unique_lock lock(mutex_);
  const RequestId id = arrival.id = ++last_id_;
  try {
    post_locked(std::move(arrival));
    while (!decided_.wait_for(lock, kWatchInterval, [&] { return dispatches_.contains(id); })) {
      if (is_abandoned && is_abandoned())
        fail(ErrorKind::kInterrupted, "the request was abandoned");
    }
  } catch (const std::exception&) {
    post_locked(Finished{.id = id, .was_sent = false});
    throw;
  }
  return std::move(dispatches_.extract(id).mapped());
}

void Executor::post(Event event) {
  const std::scoped_lock lock(mutex_);
  post_locked(std::move(event));
}

bool Executor::is_quiet() {
  const std::scoped_lock lock(mutex_);
  return state_.jobs.empty();
}

void Executor::save_all(const Abandoned& is_abandoned) {
  std::unique_lock lock(mutex_);
  post_locked(SaveAll());
  while (!decided_.wait_for(lock, kWatchInterval, [&] { return !state_.saving_all_since; })) {
    if (is_abandoned()) fail(ErrorKind::kInterrupted, "the request was abandoned");
  }
}

void Executor::post_locked(Event event) {
  const Clock::time_point wake_at = state_.wake_at;
  std::deque<Event> events;
  for (events.push_back(std::move(event)); !events.empty(); events.pop_front()) {
    for (Action& action : step(state_, std::move(events.front()), Clock::now())) {
      if (std::optional<Event> failure = perform(std::move(action)))
        events.push_back(std::move(*failure));
    }
  }
  if (state_.wake_at != wake_at) rescheduled_.notify_one();
}

std::optional<Event> Executor::start(const std::function<Event()>& work, const Event& failure) {
  const auto task = [this, work, failure] {
    Event event = failure;
    try {
      event = work();
    } catch (const std::exception&) {
      counters_.add(Counter::kWarnings, 1);  // Memory has run out, as the backend logs all else.
    }
    post(std::move(event));
  };
  return tasks_.start(task) ? std::nullopt : std::optional(failure);
}

std::optional<Event> Executor::perform(Action action) {
  const Abandoned gives_up = [this] { return gives_up_.load(); };
  if (auto* const meet = std::get_if<Meet>(&action))
    return start([=, this, meet = *meet] { return backend_.meet(meet, gives_up); }, Met());
  if (std::holds_alternative<Survey>(action))
    return start([=, this] { return backend_.survey(gives_up); }, Surveyed());
  if (auto* const find = std::get_if<Find>(&action))
    return start([this, find = *find] { return backend_.find(find); }, Found{.id = find->id});
  if (auto* const move = std::get_if<Move>(&action)) {
    const auto interrupt = interrupts_[move->slot] = std::make_shared<std::atomic<bool>>();
    const Abandoned is_interrupted = [interrupt] { return interrupt->load(); };
    Moved failure{.slot = move->slot, .content = move->content};
    // The scheduler would at once ask again for boundaries or an erase that are still wanting.
    failure.content.lacks_boundaries = false;
    if (move->kind == Move::Kind::kErase || move->kind == Move::Kind::kLend) failure.content = {};
    return start([=, this, move = *move] { return backend_.move(move, gives_up, is_interrupted); },
                 failure);
  }
  if (auto* const interrupt = std::get_if<Interrupt>(&action))
    *interrupts_.at(interrupt->slot) = true;
  if (auto* const use = std::get_if<NoteUse>(&action)) backend_.note_use(use->session);
  if (auto* const log = std::get_if<Log>(&action))
    log->is_warning ? counters_.warn(log->line) : counters_.note(log->line);
  if (auto* const dispatch = std::get_if<Dispatch>(&action)) {
    dispatches_[dispatch->id] = *dispatch;
    decided_.notify_all();
  }
  if (std::holds_alternative<SavedAll>(action)) decided_.notify_all();
  if (auto* const stopped = std::get_if<Stopped>(&action)) {
    stopped_ = *stopped;
    decided_.notify_all();
  }
  return std::nullopt;
}

void Executor::keep_time(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    const Clock::time_point wake_at = state_.wake_at;
    rescheduled_.wait_until(lock, stop, std::min(wake_at, Clock::now() + 1h),
                            [&] { return state_.wake_at != wake_at; });
    if (Clock::now() >= state_.wake_at) post_locked(Tick());
  }
}

bool Executor::stop() {
  const Clock::time_point deadline = Clock::now() + kStopTimeout;
  std::unique_lock lock(mutex_);
  post_locked(Stopping());
  while (!decided_.wait_for(lock, kCheckInterval, [&] { return stopped_.has_value(); })) {
    lock.unlock();
    if (!gives_up_ && (Clock::now() > deadline || !backend_.is_responsive())) gives_up_ = true;
    lock.lock();
  }
  return stopped_->has_saved_all;
}

}  // namespace kvtrie
