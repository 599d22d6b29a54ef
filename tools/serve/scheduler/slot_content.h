#pragma once

// These types describe requests and slots, and say what llama-server would reuse for a prompt.

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tools/library/served_sessions.h"

namespace kvtrie {

// No save or restore is worth making for fewer tokens, since checking a restore prefills this many.
constexpr uint32_t kMinGainTokens = 32;

// A shorter prefill is mostly overhead, so no rate is taken from it.
constexpr double kMinTimedTokens = 128;

// Describes how one running server treats its slots.
struct ServerBehaviour {
  uint32_t slots = 1;
  uint32_t context_tokens = 0;  // This is the context of one slot.
  uint32_t shared_cells = 0;    // The slots have at least this many together, if they share them.
  bool rewinds = true;          // A slot can be cut back to any prefix.
  bool is_recurrent = false;
  bool makes_checkpoints = false;
  bool saves_checkpoints = false;  // Older servers leave them out of a slot file.
  // With a sliding window, newer servers reuse a shorter prefix than this only from a checkpoint.
  uint32_t min_unaided_reuse = 0;
  bool empties_idle_slots = false;  // It does so whenever a request starts.
  bool pins_messages = true;        // The route /v1/messages obeys `id_slot`.
  bool shows_slots = false;         // It tells which slots are busy.
  bool shows_tokens = false;        // It also tells how many tokens each holds.
  bool has_adapters = false;
  // It moves runs of this many tokens for reuse (--cache-reuse), or none for 0. This is empty if
  // unknown.
  std::optional<uint32_t> min_chunk;
};

// Describes what a client's request will do to the server's slots.
struct SlotRequest {
  enum class Kind : uint8_t {
    kText,    // It runs `tokens` in one slot. Those may have keys for media.
    kOpaque,  // It takes one slot and cannot be cached: it has infill or adapters.
    kOther,   // It takes any number of slots, of the server's choice.
  };

  Kind kind = Kind::kOther;
  std::vector<Token> tokens;
  // An opaque request has a hash for each piece of its prompt, which leads a next turn to its slot.
  std::vector<Token> outline;
  std::string chat;  // A chat is kept here as the body of a chat completion.
  uint32_t messages = 0;
  std::optional<uint32_t> slot;       // This is the client's own `id_slot`.
  std::optional<uint32_t> min_chunk;  // This is its own `n_cache_reuse`.
  bool reuses_cache = true;
  bool may_be_stored = true;
  KeyTag key_tag = 0;
  bool has_prompt = false;    // Its route generates text, and tells how many tokens were reused.
  bool is_messages = false;   // The route is /v1/messages.
  bool is_resumable = false;  // The server goes on generating when the client has left.
  bool edits_slots = false;   // It restores or erases a slot, which no report of the server shows.
};

// This is what a reply says about the server's work. A count is empty if the reply does not give
// it.
struct ReplyCounts {
  uint64_t bytes = 0;
  std::optional<double> reused_tokens;
  std::optional<double> generated_tokens;
  std::optional<double> prefilled_tokens;
  std::optional<double> prefill_ms;
};

// Describes what a slot, or a copy of one, is believed to hold. The server compares tokens itself,
// so a wrong belief costs only time.
struct SlotContent {
  // These are the prompt's tokens. The generated ones after them are known only after a save.
  std::vector<Token> tokens;
  // The slot holds at most this many tokens, and just this many if they are counted.
  uint32_t max_tokens = 0;
  bool is_counted = true;
  std::shared_ptr<const SlotRequest> request;  // This ran last in the slot.
  // This names the session that the slot was last saved as or restored from, if there is one.
  std::string session;
  uint64_t file_bytes = 0;  // This is the size of that save.

  bool is_unsaved = false;
  bool is_private = false;  // Its request was not to be stored.
  KeyTag key_tag = 0;
  bool is_copy = false;  // A copy of a sliding window has only the cells that `min_reuse` tells of.
  bool was_continued = false;  // The conversation has had more than one turn.
  bool may_be_empty = false;   // The server may have emptied the slot, or never have filled it.
  // The archive may not yet serve a retry or an edit of the last request.
  bool lacks_boundaries = false;

  // A save records this as the origin of the rows, which decides who will trust them.
  Origin origin = Origin::kImported;
  // This many first rows may have been decoded from lossy ones, and must never be quantised again.
  uint32_t decoded_tokens = 0;
  // The server has reused rows that were not known to be there, so they may be any that it has
  // held.
  bool has_other_rows = false;
  // The server may have moved rows to other positions, which makes them approximate.
  bool may_be_shifted = false;

  // The server can rewind the slot to these lengths. It may have more checkpoints than are known.
  std::vector<uint32_t> checkpoints;
  uint32_t max_checkpoints = 0;
  // A restored sliding window lacks the cells for reusing fewer tokens than this, and the server
  // may not notice.
  uint32_t min_reuse = 0;

  // Returns how many first tokens it has in common with the prompt, less the last, which always
  // runs.
  uint32_t common_tokens(std::span<const Token> prompt) const;
  // Returns whether `prompt` continues the last prompt, so that at most the reply is lost.
  bool is_continued_by(std::span<const Token> prompt) const;
  // These return how many of the prompt's first tokens the server will surely reuse, and how many
  // it may reuse, given checkpoints and cells that are not known.
  uint32_t sure_reuse(std::span<const Token> prompt, const ServerBehaviour& server) const;
  uint32_t likely_reuse(std::span<const Token> prompt, const ServerBehaviour& server) const;
  // Returns whether the server would abort on the prompt, or reply wrongly, with the slot as it is.
  // An empty prompt stands for one that is not known.
  bool must_be_erased_for(std::span<const Token> prompt, const ServerBehaviour& server) const;

  // Updates the belief after the server has run `done` here. `status` is 0 if the reply broke off.
  void record(std::shared_ptr<const SlotRequest> done, int status, const ReplyCounts& counts,
              const ServerBehaviour& server);
};

// With --cache-reuse, the server moves later runs of a slot's tokens up to the common prefix.
struct ChunkReuse {
  uint32_t tokens = 0;
  uint32_t longest = 0;
};
// Returns what it would so reuse, if it took runs of at least `min_chunk` tokens.
ChunkReuse chunk_reuse(std::span<const Token> held, std::span<const Token> prompt,
                       uint32_t min_chunk);

// Returns whether the server turned the request down before it touched a slot.
bool is_refusal(int status);

}  // namespace kvtrie
