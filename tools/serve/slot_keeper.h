#pragma once

#include "tools/serve/slot_mover.h"

namespace kvtrie {

struct KeeperOptions {
  HttpAddress upstream;
  std::filesystem::path slot_folder;
  std::chrono::duration<double> save_idle{};
  // Identifies the server's model from the files that it names. Throws if that cannot be done.
  std::function<ServedModel(const std::string& path, const std::vector<Adapter>&,
                            uint32_t context_tokens)>
      identify;
};

// Holds the state of one request from its admission to the end of its reply.
struct ActiveRequest {
  // The proxy sets these before `admit`.
  SlotRequest request;
  Clock::duration tokenize_time{};

  // `admit` sets these. A request without a slot may use any of them.
  std::optional<uint32_t> slot;
  std::optional<Restored> restored;
  // The server will ignore `slot` and choose for itself, so no other request may run.
  bool takes_all_slots = false;
  // By this time the server is expected to have queued the request.
  Clock::time_point queued_by;

  // The proxy sets these before `finish`. The status stays 0 if the reply broke off.
  int status = 0;
  ReplyCounts counts;

  std::atomic<bool> is_finished = false;
};

// The scheduler decides which slot each request gets, and when slots are saved. Requests are
// admitted one at a time, in order of arrival, and the holder of the lock owns all state here. Any
// thread may call it.
class SlotKeeper {
 public:
  SlotKeeper(KeeperOptions options, SessionStore& store, Runtime& runtime, Counters& counters);

  // Probes the server, which must answer without a key. Throws if its slots cannot be cached.
  void attach();
  // Prepares a slot, and returns once the request may be sent. Throws only kInterrupted.
  void admit(const std::shared_ptr<ActiveRequest>& active, const LlamaClient& client,
             const Abandoned& is_abandoned);
  // Marks an admitted request's reply as ended. This takes no lock, since the lock's holder may be
  // waiting for that very reply.
  void finish(ActiveRequest& active);

  // Saves the slots that have been idle for long enough, or else compacts a nearly full archive. It
  // gives way to requests, and to `is_stopping`.
  void save_if_idle(const Abandoned& is_stopping);
  // Saves every slot, once no request is left. Returns false if one could not be saved.
  bool save_all();

 private:
  class LockGuard;

  // Notices whether the server was replaced or has slept, and updates the slots to match.
  void sync_with_server();
  std::string signature_of(const ServerProps& props) const;
  // Saves what a new server's slots hold, and then probes it.
  void adopt_server(const ServerProps& props);
  // Updates the slots of the requests whose replies have ended, and drops those requests.
  void record_finished();
  void record(ActiveRequest& active, SlotMover& mover);
  // Waits with the lock held, and records the requests that finish meanwhile.
  void wait(const std::function<bool()>& is_ready,
            Clock::time_point deadline = Clock::time_point::max());

  // Waits for a slot, saves what the request would overwrite, and restores its prefix.
  void assign_slot(ActiveRequest& active, SlotMover& mover);
  // Returns the idle slot in which the request gains the most and costs others the least.
  uint32_t choose_slot(const SlotRequest& request, SlotMover& mover);
  // Saves the other slots whose state the server may drop for a request in slot `id`.
  void save_displaced_slots(uint32_t id, const ActiveRequest& active, SlotMover& mover);
  void save_with_boundaries(uint32_t id, SlotMover& mover);

  KeeperOptions options_;
  SessionStore& store_;
  Runtime& runtime_;
  Counters& counters_;
  FairMutex mutex_;
  Abandoned is_abandoned_;        // It belongs to the lock's holder.
  LlamaClient client_;            // It has the credentials that the server accepted last.
  std::string server_signature_;  // It identifies the server that was met last, cached or not.
  bool has_adapters_ = false;
  std::optional<SlotMover> mover_;  // It is empty while the server's slots cannot be cached.
  std::vector<std::shared_ptr<ActiveRequest>> active_requests_;
  Clock::time_point last_finish_;
  int interrupted_saves_ = 0;
  bool may_shrink_ = false;
};

}  // namespace kvtrie
