#pragma once

#include "tools/serve/llama/llama_client.h"

namespace kvtrie {

// Describes what a client's request will do to the server's slots.
struct SlotRequest {
  enum class Kind : uint8_t {
    kText,      // It runs `tokens` in one slot.
    kOpaque,    // It takes one slot and cannot be cached: it has images, infill or adapters.
    kUnpinned,  // It takes whichever slots the server likes.
  };

  Kind kind = Kind::kUnpinned;
  std::vector<Token> tokens;
  std::string chat;              // A chat is kept here as the body of a chat completion.
  std::optional<uint32_t> slot;  // This is the client's own `id_slot`.
  bool reuses_cache = true;
  bool is_messages = false;  // The route is /v1/messages, where older servers ignore `id_slot`.

  // Returns whether a POST to this route may change a slot. Routes that are not known may.
  static bool concerns_slots(std::string_view route);
  // Reads a request, and has the server tokenize its prompt. Throws kIo unless the server would
  // accept this client's request now.
  static SlotRequest read(std::string_view route, const std::string& body,
                          const LlamaClient& client);
};

// Adds `id_slot` to the body of a request that is not kUnpinned, and changes no other byte.
void pin_to_slot(std::string& body, uint32_t slot);

// Returns how many of the prompt's tokens the next turn or a retry would keep, and then how many an
// edit of the last message would. For a prompt that is no chat, it returns only the first.
std::vector<uint32_t> turn_boundaries(const SlotRequest& request, const LlamaClient& client);

}  // namespace kvtrie
