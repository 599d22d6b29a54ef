#pragma once

#include "tools/engine/server/llama_client.h"
#include "tools/http/memory_budget.h"
#include "tools/serve/llama/media_prompts.h"
#include "tools/serve/scheduler/slot_content.h"

namespace kvtrie {

// Returns whether a request for this route may change a slot.
bool concerns_slots(const HttpRequest& request, std::string_view route);

// This is what reading a request takes.
struct RequestReader {
  const LlamaClient& client;
  const ServerProps& props;  // They are empty if the server has not told them.
  MediaPrompts& media;
  MemoryBudget& budget;
};

// Reads a request, and has the server tokenize its prompt. One that is no JSON, such as a form, or
// that the budget has no room to parse, is not cached. Throws kIo if the server is away or refuses
// this client.
SlotRequest read_slot_request(std::string_view route, const HttpRequest& request,
                              const RequestReader& reader);

// Adds `id_slot` to the body of a request that takes one slot, and changes no other byte.
void pin_to_slot(std::string& body, uint32_t slot);

// Returns how many of the prompt's tokens the next turn or a retry would keep, and then how many an
// edit of the last message would. For a prompt that is no chat, it returns only the first.
std::vector<uint32_t> turn_boundaries(const SlotRequest& request, const LlamaClient& client);

// Returns how many of the prompt's tokens an edit of the user's last message would keep, if other
// messages have followed that, as in a run of tool calls. Otherwise it returns 0.
uint32_t tokens_before_tool_calls(const SlotRequest& request, const LlamaClient& client);

}  // namespace kvtrie
