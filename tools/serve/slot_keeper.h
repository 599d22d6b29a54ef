#pragma once

#include "tools/serve/slot_mover.h"

namespace kvtrie {

struct KeeperOptions {
  HttpAddress upstream;
  std::filesystem::path slot_folder;
  std::chrono::duration<double> save_idle{};
  // Which model the server runs, from the files that it names. Throws if that cannot be known.
  std::function<ServedModel(const std::string& path, const std::vector<Adapter>&,
                            uint32_t context_tokens)>
      identify;
};

// A request from its admission to the end of its reply.
struct Flight {
  SlotRequest request;
  Clock::duration reading{};  // how long the server took to find its tokens

  // Set on admission.
  std::optional<uint32_t> slot;
  std::optional<Restored> restored;
  bool takes_all_slots = false;  // the server chooses, and no other request may run
  Clock::time_point queued_by;

  // Set before `land`.
  int status = 0;  // if the reply came to its end
  ReplyCounts counts;

  std::atomic<bool> has_landed = false;
};

// Decides which slot each request gets, and when slots are saved. Requests are admitted one at a
// time, in order, and whoever has the turn owns all state here. Any thread may call it.
class SlotKeeper {
 public:
  SlotKeeper(KeeperOptions options, SessionStore& store, Runtime& runtime, Counters& counters);

  // Gets to know the server, if it answers without a key. Throws if its slots cannot be cached.
  void attach();
  // Returns once the request may be sent. Throws only kInterrupted.
  void admit(const std::shared_ptr<Flight>& flight, const LlamaClient& client,
             const Abandoned& is_abandoned);
  void land(Flight& flight);

  // Saves a slot that has been idle for long enough. It gives way to requests, and to
  // `is_stopping`.
  void save_if_idle(const Abandoned& is_stopping);
  // Once no request is left. False if a slot could not be saved.
  bool save_all();

 private:
  class Shift;

  void follow_server();
  std::string instance_of(const ServerProps& props) const;
  void start_afresh(const ServerProps& props);
  void collect();
  void record(Flight& flight, SlotMover& mover);
  void wait(const std::function<bool()>& is_ready,
            Clock::time_point deadline = Clock::time_point::max());

  void place(Flight& flight, SlotMover& mover);
  uint32_t choose(const SlotRequest& request, SlotMover& mover);
  void make_room(uint32_t id, const Flight& flight, SlotMover& mover);
  void put_away(uint32_t id, SlotMover& mover);

  KeeperOptions options_;
  SessionStore& store_;
  Runtime& runtime_;
  Counters& counters_;
  Turns turns_;
  Abandoned is_abandoned_;  // the turn's holder's
  LlamaClient client_;      // with the credentials that were last accepted
  std::string instance_;    // of the server that was last met, cached or not
  bool has_adapters_ = false;
  std::optional<SlotMover> mover_;
  std::vector<std::shared_ptr<Flight>> flights_;
  Clock::time_point last_landing_;
  int interrupted_saves_ = 0;
  bool may_shrink_ = false;
};

}  // namespace kvtrie
