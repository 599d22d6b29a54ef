#pragma once

#include "tools/serve/session_store.h"
#include "tools/serve/slot.h"

namespace kvtrie {

class SlotFile;

// Describes a restore, for the request's line in the log.
struct Restored {
  std::string name;
  uint32_t tokens = 0;
  double seconds = 0;
};

// Moves states between the idle slots of one running server and the archive. Trouble is logged and
// worked around; only kInterrupted is thrown. One thread at a time may use it.
class SlotMover {
 public:
  // Calls go through `client`, which the caller may change meanwhile. `record_finished` updates the
  // slots whose replies have ended since it was last called.
  SlotMover(ServerTraits server, const LlamaClient& client, std::filesystem::path folder,
            SessionStore& store, Runtime& runtime, Counters& counters,
            std::function<void()> record_finished);

  // Stores what a slot holds when the proxy first meets its server, as probing will erase that.
  static void save_existing(const LlamaClient& client, uint32_t slot,
                            const std::filesystem::path& folder, const ServedModel& model,
                            SessionStore& store, Counters& counters);

  const ServerTraits& server() const { return server_; }
  std::vector<Slot>& slots() { return slots_; }
  // Sets how long a save waits for another writer of the archive.
  void set_writer_timeout(std::chrono::milliseconds timeout) { writer_timeout_ = timeout; }
  // Updates the estimate of the time that prefilling a token takes.
  void record_prefill_rate(const ReplyCounts& counts);

  // Stores the slot if it has changed. Returns false if it is left unsaved.
  bool save(uint32_t id);
  // Some models' states cannot be rewound once they are restored. For those, this rewinds the live
  // slot to the ends of its last messages, and saves it at each, for a retry or an edit.
  void save_boundaries(uint32_t id, const Abandoned& is_abandoned);
  // Restores the longest stored prefix of the prompt, if that is quicker than going on from what
  // the slot holds.
  std::optional<Restored> restore(uint32_t id, std::span<const Token> prompt);
  void erase(uint32_t id);
  // Call this before anything runs in slot `id`. If the server then empties its idle slots, this
  // saves them first.
  void save_other_idle_slots(uint32_t id);

 private:
  // Returns false if the archive is full.
  bool save_once(uint32_t id, ArchiveWriter& archive);
  // `reusable` is the number of tokens that the slot can reuse without a restore.
  bool is_worth_restoring(const Match& match, uint32_t reusable) const;
  void load(uint32_t id, Match& match);
  void write_file(Match& match, const SlotDialect& dialect, SlotFile& file);
  // Has the server compute the session's first rows, and throws unless the file's agree.
  void check_rows(uint32_t id, const Match& match, SlotFile& file);

  ServerTraits server_;
  const LlamaClient& client_;
  std::filesystem::path folder_;
  SessionStore& store_;
  Runtime& runtime_;
  Counters& counters_;
  std::function<void()> record_finished_;
  std::vector<Slot> slots_;
  // A request may be waiting for the save, so by default another writer gets only half a second.
  std::chrono::milliseconds writer_timeout_{500};
  std::optional<double> prefill_token_seconds_;
  std::map<Codec, double> restore_byte_seconds_;
};

}  // namespace kvtrie
