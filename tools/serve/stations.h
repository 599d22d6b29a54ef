#pragma once

#include <list>

#include "tools/serve/llama/router.h"
#include "tools/serve/station.h"

namespace kvtrie {

// This has the station of each model that is running, and lets requests into them. A lone server
// is the model with no name.
//
// A router unloads an idle model at once when another needs its place, and the slots go with it. So
// no request for a model that is not running gets through before the others' slots are saved. If
// the router is full, new requests are held until the least recently used idle model is unloaded.
// The router must not choose that itself, as it takes a model for idle between two of the proxy's
// calls for one request. Loads are made one at a time, in the order of their requests. Any thread
// may call this.
class Stations {
 public:
  // While a visit lives, its station counts as busy.
  using Visit = std::shared_ptr<Station>;

  Stations(StationOptions options, const SharedParts& parts);

  // These throw kInterrupted if `is_abandoned` becomes true.

  Visit visit_lone_server(const Abandoned& is_abandoned);

  struct Routing {
    const LlamaClient& router;
    uint32_t most_models = 0;
    bool may_load = true;
  };
  // Returns null if there is no such model, or it is not running and may not be loaded. It may
  // still be loading.
  Visit visit(const std::string& model, const Routing& routing, const Abandoned& is_abandoned);

  // Saves the idle slots of all models.
  void save_all(const Abandoned& is_abandoned);

  // The router may have loaded or unloaded models by itself, so it is asked before the next visit.
  void doubt_models();

  // A request has gone to a model that is not known.
  void note_untracked_request();
  // Tells the lone server's scheduler that its server was asleep.
  void report_sleep(Slept slept);

  // Holds new requests, waits for the visits to end, and saves and closes all stations. Then it
  // calls `work` with those, and lets the requests go on. Returns false if a slot was not saved.
  bool close_all(const std::function<void(std::span<const std::shared_ptr<Station>>)>& work,
                 const Abandoned& is_abandoned);

  void end_training();

  // Destroys the stations of models that have been unloaded, which may take a while.
  void sweep();

 private:
  struct Seat {
    RoutedModel model;
    bool is_in_doubt = false;
    std::shared_ptr<Station> station;
    int visits = 0;
    Clock::time_point left_at;  // The last visit ended then.
  };

  struct Waiter {
    const std::string& model;
    Visit visit;
  };

  Visit enter(const std::string& model, const Routing* routing, const Abandoned& is_abandoned);
  void wait(std::unique_lock<std::mutex>& lock, const Abandoned& is_abandoned);
  Seat* open_seat(const std::string& name);
  Seat* find_seat(const std::string& name);
  void admit_waiters();
  void make_way(const std::string& model, const Routing& routing, const Abandoned& is_abandoned);
  void learn_models(const LlamaClient& router);
  void retire(Seat& seat);
  std::vector<std::shared_ptr<Station>> open_stations();

  StationOptions options_;
  SharedParts parts_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Seat> seats_;  // None is ever removed.
  std::list<Waiter> waiters_;
  bool is_making_way_ = false;
  bool is_holding_ = false;
  bool is_closing_ = false;
  std::vector<std::shared_ptr<Station>> retired_;
};

}  // namespace kvtrie
