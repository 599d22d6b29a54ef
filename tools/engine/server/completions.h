#pragma once

// These are the three ways in which the engine asks the route /completion to run tokens. A prompt
// begins with the `held` tokens that its slot has, and each throws if the server computes those
// again where that would spoil a trial.

#include "tools/engine/server/server_access.h"

namespace kvtrie {

struct SlotPrompt {
  std::span<const Token> tokens;
  size_t held = 0;
  bool must_reuse = false;
};

// The server always draws a token, and fails if that is half a character. So it is made to draw
// `drawn`, which is not added to the slot.
void run_prompt(const HeldSlot& slot, const SlotPrompt& prompt, Token drawn);
// Also returns what is predicted after the prompt, with the log-probability of `drawn`.
LikeliestTokens predict_after(const HeldSlot& slot, const SlotPrompt& prompt, Token drawn);

struct StreamedReply {
  // The server leaves out of these a token that ends in the middle of a character.
  std::vector<Token> tokens;
  size_t drawn = 0;       // This counts them all.
  bool has_last = false;  // The last that was drawn is among the tokens.
};
StreamedReply stream_reply(const HeldSlot& slot, const SlotPrompt& prompt,
                           const SamplingOptions& options, uint32_t most,
                           const std::function<void(std::string_view)>& on_text);

}  // namespace kvtrie
