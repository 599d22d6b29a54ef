#pragma once

#include "tools/serve/session_store.h"
#include "tools/serve/slot.h"

namespace kvtrie {

class SlotFile;

struct Restored {
  std::string name;
  uint32_t tokens = 0;
  double seconds = 0;
};

// Moves states between the idle slots of one running server and the archive. Trouble is logged and
// worked around; only kInterrupted is thrown. One thread at a time may use it.
class SlotMover {
 public:
  // Calls go through `client`, which the caller may change meanwhile. `catch_up` records the
  // replies that have ended since it was last called.
  SlotMover(ServerTraits server, const LlamaClient& client, std::filesystem::path folder,
            SessionStore& store, Runtime& runtime, Counters& counters,
            std::function<void()> catch_up);

  // Stores what a server that is new to the proxy has in a slot.
  static void rescue(const LlamaClient& client, uint32_t slot, const std::filesystem::path& folder,
                     const ServedModel& model, SessionStore& store, Counters& counters);

  const ServerTraits& server() const { return server_; }
  std::vector<Slot>& slots() { return slots_; }
  void set_patience(std::chrono::milliseconds patience) { patience_ = patience; }
  void hear_of_prefill(const ReplyCounts& counts);

  // False if the slot is left unsaved.
  bool save(uint32_t id);
  // Where the server cannot rewind a restored state, rewinds the live one to the ends of its last
  // messages, and saves it there too.
  void save_boundaries(uint32_t id, const Abandoned& is_abandoned);
  // Restores the longest stored prefix of the prompt, if that is quicker than going on from what
  // the slot holds.
  std::optional<Restored> restore(uint32_t id, std::span<const Token> prompt);
  void erase(uint32_t id);
  // Comes before anything is run in the slot, as that may empty the others.
  void clear_way(uint32_t id);

 private:
  // False if the archive is full.
  bool save_once(uint32_t id, ArchiveWriter& archive);
  bool pays(const Match& match, uint32_t supplied) const;
  void load(uint32_t id, Match& match);
  void write(Match& match, const SlotDialect& dialect, SlotFile& file);
  void check(uint32_t id, const Match& match, SlotFile& file);

  ServerTraits server_;
  const LlamaClient& client_;
  std::filesystem::path folder_;
  SessionStore& store_;
  Runtime& runtime_;
  Counters& counters_;
  std::function<void()> catch_up_;
  std::vector<Slot> slots_;
  std::chrono::milliseconds patience_{500};  // with another writer
  std::optional<double> prefill_token_seconds_;
  std::map<Codec, double> restore_byte_seconds_;
};

}  // namespace kvtrie
