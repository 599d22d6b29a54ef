#include "tools/serve/stations.h"

namespace kvtrie {
namespace {

// A waiting request notices within this time that its client has left.
constexpr std::chrono::milliseconds kWatchInterval{20};

}  // namespace

Stations::Stations(StationOptions options, const SharedParts& parts)
    : options_(std::move(options)), parts_(parts) {
  seats_[""].model.is_running = true;
}

void Stations::wait(std::unique_lock<std::mutex>& lock, const Abandoned& is_abandoned) {
  changed_.wait_for(lock, kWatchInterval);
  if (is_abandoned && is_abandoned()) fail(ErrorKind::kInterrupted, "the request was abandoned");
}

Stations::Seat* Stations::find_seat(const std::string& name) {
  if (const auto found = seats_.find(name); found != seats_.end()) return &found->second;
  for (auto& [id, seat] : seats_) {
    if (std::ranges::count(seat.model.aliases, name) != 0) return &seat;
  }
  return nullptr;
}

// Returns null unless the model is known to be running.
Stations::Seat* Stations::open_seat(const std::string& name) {
  Seat* const seat = find_seat(name);
  return seat != nullptr && seat->model.is_running && !seat->is_in_doubt ? seat : nullptr;
}

void Stations::admit_waiters() {
  for (Waiter& waiter : waiters_) {
    Seat* const seat = waiter.visit ? nullptr : open_seat(waiter.model);
    if (seat == nullptr) continue;
    const RoutedModel& model = seat->model;
    if (!seat->station) {
      seat->station = std::make_shared<Station>(
          options_, parts_, model.id,
          options_.settings_of(model.id.empty() ? nullptr : &model.arguments));
    }
    ++seat->visits;
    waiter.visit = {seat->station.get(), [this, seat, kept = seat->station](Station*) {
                      const std::scoped_lock lock(mutex_);
                      --seat->visits;
                      seat->left_at = Clock::now();
                      changed_.notify_all();
                    }};
    changed_.notify_all();
  }
}

Stations::Visit Stations::visit_lone_server(const Abandoned& is_abandoned) {
  return enter({}, nullptr, is_abandoned);
}

Stations::Visit Stations::visit(const std::string& model, const Routing& routing,
                                const Abandoned& is_abandoned) {
  return enter(model, &routing, is_abandoned);
}

Stations::Visit Stations::enter(const std::string& model, const Routing* routing,
                                const Abandoned& is_abandoned) {
  Visit visit;  // Its end takes the lock, so it must outlive that.
  std::unique_lock lock(mutex_);
  const auto self = waiters_.insert(waiters_.end(), {.model = model});
  const auto needs_way = [&](const Waiter& waiter) {
    return !waiter.visit && open_seat(waiter.model) == nullptr;
  };
  bool makes_way = false;
  std::exception_ptr failure;
  try {
    while (!makes_way) {
      if (!is_holding_ && !is_closing_) admit_waiters();
      if (self->visit) break;
      makes_way = routing != nullptr && !is_making_way_ && !is_closing_ &&
                  std::ranges::find_if(waiters_, needs_way) == self;
      if (!makes_way) wait(lock, is_abandoned);
    }
    if (makes_way) {
      is_making_way_ = true;
      lock.unlock();
      make_way(model, *routing, is_abandoned);
      lock.lock();
      // All that have waited for this model get in before another can take its place.
      admit_waiters();
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
    if (!lock.owns_lock()) lock.lock();
  }
  if (makes_way) is_making_way_ = is_holding_ = false;
  visit = std::move(self->visit);
  waiters_.erase(self);
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
  return visit;
}

void Stations::retire(Seat& seat) {
  if (!seat.station) return;
  seat.station->end_training();
  retired_.push_back(std::exchange(seat.station, nullptr));
}

void Stations::learn_models(const LlamaClient& router) {
  std::map<std::string, RoutedModel> listed;
  for (RoutedModel& model : routed_models(router)) listed[model.id] = std::move(model);
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, model] : listed) seats_.try_emplace(id);
  for (auto& [id, seat] : seats_) {
    if (id.empty()) continue;
    RoutedModel& model = listed[id];
    if (!model.is_running || model.arguments != seat.model.arguments) retire(seat);
    seat.model = std::move(model);
    seat.is_in_doubt = false;
  }
}

void Stations::make_way(const std::string& model, const Routing& routing,
                        const Abandoned& is_abandoned) {
  learn_models(routing.router);
  std::unique_lock lock(mutex_);
  Seat* const wanted = find_seat(model);
  if (wanted == nullptr || !wanted->model.can_be_loaded || !routing.may_load) return;

  const auto is_running = [](const auto& pair) {
    return !pair.first.empty() && pair.second.model.is_running;
  };
  const auto is_idle = [&](const auto& pair) {
    return is_running(pair) && pair.second.visits == 0;
  };
  is_holding_ =
      routing.most_models != 0 && std::ranges::count_if(seats_, is_running) >= routing.most_models;
  while (is_holding_ && std::ranges::none_of(seats_, is_idle)) wait(lock, is_abandoned);
  const std::string id = wanted->model.id;
  Seat* displaced = nullptr;
  for (auto& pair : seats_) {
    if (is_holding_ && is_idle(pair) &&
        (displaced == nullptr || pair.second.left_at < displaced->left_at))
      displaced = &pair.second;
  }
  lock.unlock();

  // A router that watches the memory may unload a model even if it is not full.
  save_all(is_abandoned);
  if (displaced != nullptr) {
    lock.lock();
    retire(*displaced);
    displaced->is_in_doubt = true;
    const std::string displaced_id = displaced->model.id;
    lock.unlock();
    unload(routing.router.until({}), displaced_id);
  }
  const bool is_loading = begin_to_load(routing.router, id);
  learn_models(routing.router);
  // If the router had no idle model after all, the visit waits in its own queue.
  lock.lock();
  if (!is_loading) wanted->model.is_running = true;
}

std::vector<std::shared_ptr<Station>> Stations::open_stations() {
  std::vector<std::shared_ptr<Station>> stations;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, seat] : seats_) {
    if (seat.station) stations.push_back(seat.station);
  }
  return stations;
}

void Stations::save_all(const Abandoned& is_abandoned) {
  for (const std::shared_ptr<Station>& station : open_stations())
    station->executor().save_all(is_abandoned);
}

void Stations::doubt_models() {
  const std::scoped_lock lock(mutex_);
  for (auto& [id, seat] : seats_) seat.is_in_doubt = !id.empty();
}

void Stations::note_untracked_request() {
  for (const std::shared_ptr<Station>& station : open_stations())
    station->backend().note_untracked_request();
}

void Stations::report_sleep(Slept slept) {
  for (const std::shared_ptr<Station>& station : open_stations()) {
    if (station->model().empty()) station->executor().post(slept);
  }
}

void Stations::end_training() {
  for (const std::shared_ptr<Station>& station : open_stations()) station->end_training();
}

bool Stations::close_all(const std::function<void(std::span<const std::shared_ptr<Station>>)>& work,
                         const Abandoned& is_abandoned) {
  const auto reopen = [this](void*) {
    doubt_models();
    const std::scoped_lock lock(mutex_);
    is_closing_ = false;
    changed_.notify_all();
  };
  const std::unique_ptr<void, decltype(reopen)> guard(this, reopen);
  std::vector<std::shared_ptr<Station>> stations;
  {
    std::unique_lock lock(mutex_);
    is_closing_ = true;
    const auto is_busy = [](const auto& pair) { return pair.second.visits != 0; };
    while (is_making_way_ || std::ranges::any_of(seats_, is_busy)) wait(lock, is_abandoned);
    for (auto& [id, seat] : seats_) {
      if (seat.station) stations.push_back(std::exchange(seat.station, nullptr));
    }
  }
  sweep();
  bool has_saved_all = true;
  for (const std::shared_ptr<Station>& station : stations)
    has_saved_all = station->stop() && has_saved_all;
  work(stations);
  return has_saved_all;
}

void Stations::sweep() {
  std::vector<std::shared_ptr<Station>> unused;
  const std::scoped_lock lock(mutex_);
  const auto rest = std::ranges::partition(
      retired_, [](const std::shared_ptr<Station>& station) { return station.use_count() > 1; });
  std::ranges::move(rest, std::back_inserter(unused));
  retired_.erase(rest.begin(), rest.end());
}

}  // namespace kvtrie
