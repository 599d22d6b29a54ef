#pragma once

#include "tools/serve/store/archivist.h"
#include "tools/serve/store/session_finder.h"

namespace kvtrie {

// These are the parts of the proxy that a move works with.
struct SlotStore {
  SlotFolder& folder;
  SessionFinder& finder;
  Archivist& archivist;
  Counters& counters;
};

// Carries out one move of the scheduler's, on an idle slot. Trouble is logged, and the answer says
// what the slot holds afterwards.
class SlotMover {
 public:
  struct Questions {
    Abandoned is_abandoned;
    Abandoned is_interrupted;
    std::function<bool()> is_same_server;  // This is asked before a saved slot is stored.
    // If this is true, a slot that has other tokens than expected is not stored. It may be private,
    // another key's, or computed with other adapters.
    std::function<bool()> must_check_save;
  };

  SlotMover(const ServerTraits& server, const LlamaClient& client, const SlotStore& store,
            const Move& move, Questions questions);

  Moved run();

  // Stores what a slot holds when the proxy first meets its server, as probing will erase that.
  static void save_existing(const LlamaClient& client, uint32_t slot, const ServedModel& model,
                            const SlotStore& store);

 private:
  using Outcome = Moved::Outcome;

  Outcome save();
  Outcome save_boundaries();
  Outcome erase();
  // Restores as much of the session as serves the prompt, and logs a failure.
  Outcome try_to_restore(const std::string& name, std::span<const Token> prompt);
  std::string best_in_place_of(const std::string& name, std::span<const Token> prompt);
  Outcome restore(const std::string& name, std::span<const Token> prompt);
  // Decodes the session into a new slot file, and returns what the slot will hold.
  SlotContent write_file(SessionReader& reader, const StoredState& stored, uint32_t tokens,
                         std::shared_ptr<SlotFile>& file);
  // Has the server compute the session's first rows, and throws unless the file's agree.
  void check_rows(const SlotContent& restored, SlotFile& file);
  std::shared_ptr<SlotFile> create_file(uint64_t bytes, bool is_sure = true);

  const ServerTraits& server_;
  const ServerBehaviour& behaviour_;
  LlamaClient client_;
  const SlotStore& store_;
  const Move& move_;
  Questions questions_;
  Abandoned should_end_;  // This is true if the move is abandoned or interrupted.
  KeyTag key_tag_;
  Moved moved_;
  SlotContent& content_ = moved_.content;
};

}  // namespace kvtrie
