#pragma once

#include "tools/serve/scheduler/scheduler.h"

namespace kvtrie {

// A choice says where a request should run, and where its prefix should come from.
struct Choice {
  uint32_t slot = 0;
  // The server surely reuses this many tokens from the best free slot, with no restore.
  uint32_t live_tokens = 0;
  // A free slot or a copy surely gives this many, with no runs of tokens moved.
  uint32_t longest_prefix = 0;
  // These are set if restoring a session gives more.
  std::optional<Offer> restore;
  const SlotContent* copy = nullptr;
  bool keeps_all_tokens = false;
  // This is set if the server's own cache may give more than either.
  const SlotContent* lost_copy = nullptr;
};

// Returns the content, or an empty one if it is another key's.
const SlotContent& as_seen_by(const SlotContent& content, const Job& job);

// Returns whether the slot could be given to the job now.
bool is_free_for(const SlotState& slot, const Job& job);

// Returns nothing if the job must wait for a slot.
std::optional<Choice> choose(const SchedulerState& state, const Job& job);

// Returns what the server would reuse of the content beyond the common prefix.
ChunkReuse chunks_in(const SchedulerState& state, const SlotContent& content, const Job& job);

}  // namespace kvtrie
