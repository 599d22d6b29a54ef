#pragma once

// The scheduler hears of the world only by these events, and changes it only by these actions.
// Each action that takes time is answered by one event.

#include <chrono>
#include <variant>

#include "tools/engine/server/slot_report.h"
#include "tools/serve/scheduler/slot_content.h"

namespace kvtrie {

using Clock = std::chrono::steady_clock;
using RequestId = uint64_t;

// A request is ready to be sent. It waits for its Dispatch.
struct Arrived {
  RequestId id = 0;
  std::shared_ptr<const SlotRequest> request;
  // This changes when another server process answers. It is empty if that could not be asked.
  std::string signature;
  // The server is expected to have queued the request within this time of its being sent.
  Clock::duration queueing_time{};
};

struct Restored {
  std::string session;
  uint32_t tokens = 0;
  double seconds = 0;
};

struct Dispatch {
  RequestId id = 0;
  std::optional<uint32_t> slot;  // This is where it will run, if that is known.
  bool pins = false;             // Otherwise the server chooses the slot.
  std::optional<Restored> restored;
  // Its client is to be isolated, and the slots are not under the proxy's control.
  bool is_refused = false;
};

// A reply has ended in whichever way, or a client has left before its request was sent.
struct Finished {
  RequestId id = 0;
  bool was_sent = true;
  int status = 0;  // This is 0 if the reply broke off.
  ReplyCounts counts;
};

// Finds out how the server behaves, which empties its slots, unless it still has this signature.
struct Meet {
  std::string known_signature;
};
struct Met {
  std::string signature;                  // This is empty if it is worth trying again.
  std::optional<ServerBehaviour> server;  // This is empty if its slots cannot be cached.
  bool is_known = false;
  bool has_emptied_slots = false;
};

// Asks the server what its slots are doing.
struct Survey {};
struct Surveyed {
  std::vector<SlotReport> slots;  // There are none if the server did not answer.
};

// Searches the archive for the longest prefix of the prompt, if that has at least this many tokens.
struct Find {
  RequestId id = 0;
  std::shared_ptr<const SlotRequest> request;
  uint32_t least_tokens = 0;
};
struct Offer {
  std::string session;
  uint32_t tokens = 0;
  uint64_t file_bytes = 0;
  Codec codec = Codec::kExact;
};
struct Found {
  RequestId id = 0;
  std::optional<Offer> offer;
};

// Does something to an idle slot. Nothing else is done to that slot until the answer has come.
struct Move {
  enum class Kind : uint8_t {
    kSave,
    kRestore,
    kErase,
    // Some models' states cannot be rewound once they are restored. For those, this rewinds the
    // live slot to the ends of its last messages, and saves it at each, for a retry or an edit.
    kSaveBoundaries,
    // This lends the slot to the trainer, which may fill it with rows that no client must get, and
    // erases it afterwards.
    kLend,
  };

  Kind kind = Kind::kSave;
  uint32_t slot = 0;
  SlotContent content;     // This is what the slot holds before.
  bool is_urgent = false;  // A request is waiting for it.

  // The rest is for a restore of `session`, as far as it serves `request`.
  std::string session;
  std::shared_ptr<const SlotRequest> request;
  std::optional<SlotContent> copy;  // This is set if this very server saved the session.
  bool keeps_all_tokens = false;    // The server may reuse some that follow the common ones.
  bool lacks_cells = false;         // The server had too few cells at the first attempt.
};
struct Moved {
  enum class Outcome : uint8_t {
    kDone,
    kFailed,
    kEmpty,        // The slot held nothing that could be saved.
    kTooFewCells,  // The server had no room for the restored state.
    kAsleep,       // The server has unloaded its model.
    kOtherServer,  // The server has been replaced.
  };

  uint32_t slot = 0;
  Outcome outcome = Outcome::kFailed;
  SlotContent content;              // This is what the slot holds now.
  std::vector<SlotContent> copies;  // These have been saved.
  double seconds = 0;
  // These are set if a restore has shown how fast the archive is decoded.
  std::optional<Codec> codec;
  double byte_seconds = 0;
};
// Hurries the slot's move. A save then hardly waits for room, and any other move ends early if it
// can.
struct Interrupt {
  uint32_t slot = 0;
};

// The server was asleep at this time, so its slots and its own cache were empty.
struct Slept {
  Clock::time_point seen_at;
};

// The trainer wants a slot with room for this many tokens, once the server has nothing else to do.
// It asks again for as long as it has none.
struct Borrow {
  uint32_t tokens = 0;
};

// The server may be about to go, so every idle slot is to be saved now.
struct SaveAll {};
struct SavedAll {};

// No more requests will come, and every slot is to be saved.
struct Stopping {};
struct Stopped {
  bool has_saved_all = true;
};

// The time that the scheduler asked to be woken at has come.
struct Tick {};
// The conversation of this session goes on, so eviction is to spare it.
struct NoteUse {
  std::string session;
};
struct Log {
  std::string line;
  bool is_warning = false;
};

using Event = std::variant<Arrived, Finished, Met, Surveyed, Found, Moved, Slept, Borrow, SaveAll,
                           Stopping, Tick>;
using Action =
    std::variant<Dispatch, Meet, Survey, Find, Move, Interrupt, NoteUse, Log, SavedAll, Stopped>;

}  // namespace kvtrie
