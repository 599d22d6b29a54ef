#pragma once

#include "tools/serve/llama/llama_client.h"

namespace kvtrie {

// What a request will do to the server's slots.
struct SlotRequest {
  enum class Kind : uint8_t {
    kText,      // it runs these tokens in one slot
    kOpaque,    // it takes one slot, for what cannot be cached: images, infill, its own adapters
    kUnpinned,  // it takes whichever slots the server likes
  };

  Kind kind = Kind::kUnpinned;
  std::vector<Token> tokens;
  std::string chat;              // as the body of a chat completion, if it is a chat
  std::optional<uint32_t> slot;  // the client's own choice
  bool reuses_cache = true;
  bool is_messages = false;  // on that route, older servers take no choice of slot

  // Whether a POST to this route may change a slot. Routes that are not known may.
  static bool concerns_slots(std::string_view route);
  // Throws kIo unless the server would take the client's request now.
  static SlotRequest read(std::string_view route, const std::string& body,
                          const LlamaClient& client);
};

// The body of a request that is not kUnpinned, with its other bytes unchanged.
void pin_to_slot(std::string& body, uint32_t slot);

// From where the prompt would be continued by the next turn or a retry, and by an edited last
// message. For a prompt that is no chat, only the first.
std::vector<uint32_t> turn_boundaries(const SlotRequest& request, const LlamaClient& client);

}  // namespace kvtrie
