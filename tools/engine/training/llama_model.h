#pragma once

#include "tools/engine/conversation.h"
#include "tools/engine/training/probed_model.h"

namespace kvtrie {

// This is a model in llama.cpp, whether that is linked or runs in a server.
class LlamaModel final : public ProbedModel {
 public:
  // Only `probe` needs the algebra.
  LlamaModel(Conversation& conversation, uint32_t context_tokens, Runtime& runtime,
             const LinearAlgebra* algebra = nullptr)
      : conversation_(conversation),
        context_tokens_(context_tokens),
        runtime_(runtime),
        algebra_(algebra) {}

  void start(size_t room) override;
  void load(ByteView file, size_t room) override;
  void append(std::span<const Token> tokens) override;
  Predictions predict(std::span<const Token> tokens) override;
  std::vector<PlaneGradient> probe(std::span<const Token> tokens, float temperature) override {
    return conversation_.probe(tokens, temperature, *algebra_);
  }
  ByteView save() override { return conversation_.save(); }
  size_t batch_tokens() const override { return conversation_.batch_tokens(); }
  bool has_digit(Token token) const override;
  Rotation rotation() const override { return conversation_.rotation(); }

  // Returns the state after the passage's first `count` tokens: from its stored rows if those can
  // be cut there, and else from a prefill.
  Bytes state_after(const Passage& passage, uint32_t count) override;
  uint32_t context_tokens() const override { return context_tokens_; }
  uint32_t least_context_tokens() const override { return conversation_.least_trial_tokens(); }
  double prefill_seconds() const { return prefill_seconds_; }

 private:
  bool restore(const Passage& passage, uint32_t count);

  Conversation& conversation_;
  uint32_t context_tokens_;
  Runtime& runtime_;
  const LinearAlgebra* algebra_;
  std::optional<StoredState> like_;  // Every context gets the cache types of this session.
  double prefill_seconds_ = 0;
};

}  // namespace kvtrie
