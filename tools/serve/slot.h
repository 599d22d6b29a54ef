#pragma once

#include "tools/serve/llama/reply_counts.h"
#include "tools/serve/llama/server_traits.h"
#include "tools/serve/llama/slot_request.h"
#include "tools/serve/turns.h"

namespace kvtrie {

// No save or restore is worth making for fewer tokens.
constexpr uint32_t kLeastGain = 32;

// What a slot of the server's is believed to hold. The server compares tokens itself, so a wrong
// belief costs only time.
struct Slot {
  std::vector<Token> tokens;   // what it generated after them is known only once it is saved
  uint32_t most_tokens = 0;    // with those
  uint32_t stored_tokens = 0;  // of the first, that the archive has
  SlotRequest request;         // its last
  Clock::time_point used;
  bool is_busy = false;
  bool is_unsaved = false;
  bool is_unsure = false;         // it may have been emptied, or never filled
  bool lacks_boundaries = false;  // the archive may not serve a retry or an edit of its request
  int failed_saves = 0;

  Origin origin = Origin::kImported;
  bool may_be_shifted = false;

  std::vector<uint32_t> checkpoints;  // to which the server can rewind
  uint32_t most_checkpoints = 0;
  // A restored window has no cells before these tokens' own, which the server may not notice.
  uint32_t least_reuse = 0;

  // Whether the prompt goes on from its last, so that at most the reply is lost.
  bool is_continued_by(std::span<const Token> prompt) const;
  // How many of the prompt's tokens the server will reuse.
  uint32_t supply(std::span<const Token> prompt, const ServerTraits& server) const;
  // Whether the server would abort or reply wrongly, unless the slot is erased first.
  bool misleads(const SlotRequest& next, const ServerTraits& server) const;

  void forget();
  // After the server has run a request in it. `status` is 0 if no reply came to its end.
  void record(SlotRequest done, int status, const ReplyCounts& counts, const ServerTraits& server);
};

}  // namespace kvtrie
