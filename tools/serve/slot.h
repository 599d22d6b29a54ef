#pragma once

#include "tools/serve/fair_mutex.h"
#include "tools/serve/llama/reply_counts.h"
#include "tools/serve/llama/server_traits.h"
#include "tools/serve/llama/slot_request.h"

namespace kvtrie {

// No save or restore is worth making for fewer tokens, since checking a restore prefills this many.
constexpr uint32_t kMinGainTokens = 32;

// Describes what one of the server's slots is believed to hold. The server compares tokens itself,
// so a wrong belief costs only time.
struct Slot {
  // These are the prompt's tokens. The generated ones after them are known only after a save.
  std::vector<Token> tokens;
  // The slot holds at most this many tokens, the generated ones included.
  uint32_t max_tokens = 0;
  // The archive has this many of the first tokens.
  uint32_t stored_tokens = 0;
  // These are the last request that ran in the slot, and the time of its end.
  SlotRequest request;
  Clock::time_point used;
  bool is_busy = false;
  bool is_unsaved = false;
  // The server may have emptied the slot, or may never have filled it.
  bool may_be_empty = false;
  // The archive may not yet serve a retry or an edit of the last request (`save_boundaries`).
  bool lacks_boundaries = false;
  int failed_saves = 0;

  // A save records this as the origin of the rows, which decides who will trust them.
  Origin origin = Origin::kImported;
  // The server may have moved rows to other positions, which makes them approximate.
  bool may_be_shifted = false;

  // The server can rewind the slot to these lengths. It may have more checkpoints than are known.
  std::vector<uint32_t> checkpoints;
  uint32_t max_checkpoints = 0;
  // A restored sliding window lacks the cells for reusing fewer tokens than this, and the server
  // may not notice.
  uint32_t min_reuse = 0;

  // Returns whether `prompt` continues the slot's last prompt, so that at most the reply is lost.
  bool is_continued_by(std::span<const Token> prompt) const;
  // Returns how many of the prompt's tokens the server will reuse from this slot.
  uint32_t reusable_tokens(std::span<const Token> prompt, const ServerTraits& server) const;
  // Returns whether the server would abort on `next`, or reply wrongly, with the slot as it is.
  bool must_be_erased_for(const SlotRequest& next, const ServerTraits& server) const;

  // Marks the slot as empty. It does not erase the server's slot.
  void mark_empty();
  // Updates the belief after the server has run `done` here. `status` is 0 if the reply broke off.
  void record(SlotRequest done, int status, const ReplyCounts& counts, const ServerTraits& server);
};

}  // namespace kvtrie
