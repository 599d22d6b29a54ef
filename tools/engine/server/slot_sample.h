#pragma once

// A build's number does not tell how it lays out its slots, and a server does not show its flags. A
// **sample**, which is a saved slot of two tokens, tells both.

#include "tools/formats/llama/llama_state.h"

namespace kvtrie {

// These tokens are in any vocabulary, and no chat begins with them.
constexpr std::array<Token, 2> kSampleTokens{7, 8};

// Returns whether the server's slots can be cut back to any prefix.
bool can_rewind(const LlamaState& sample);
bool saves_checkpoints(const LlamaState& sample);

struct SlotExtent {
  uint32_t tokens = 0;
  uint32_t checkpoints = 0;
  uint32_t window = 0;  // This is the model's, or 0.
};
// Returns an upper bound on the size of such a slot's file.
uint64_t most_slot_bytes(const LlamaState& sample, uint64_t sample_bytes, SlotExtent slot);

}  // namespace kvtrie
