#pragma once

#include <functional>

#include "format/session/token_index.h"
#include "tools/engine/engine.h"
#include "tools/engine/surprisal_record.h"
#include "tools/formats/llama/llama_restore.h"
#include "tools/library/long_rope.h"

namespace kvtrie {

// These are the user's wishes for the cache. What is unset follows the stored session, or else
// llama.cpp.
struct CacheOptions {
  std::optional<ElementType> key_type;
  std::optional<ElementType> value_type;
  std::optional<bool> flash_attention;
  Rotation rotation = Rotation::kUnknown;

  // A LongRoPE model takes these factors, unless a stored session has others.
  LongRope long_rope;
  RopeFactors rope_factors = RopeFactors::kUnknown;

  // This is the size of the engine's context, if that cannot be chosen.
  std::optional<uint32_t> fixed_tokens;

  // Returns whether the session has the types and rotation that were asked for.
  bool admits(const StoredState& stored) const;
};

// Returns whether llama.cpp's variable says so. That is read at the first call, which must come
// before an engine sets it.
bool environment_disables_rotation();
// Returns the size of the context that llama.cpp opens when it is asked for `cells`.
uint32_t padded_context(uint32_t cells);

// A conversation tracks the tokens that an engine holds. It restores them, appends to them and
// saves them.
class Conversation {
 public:
  Conversation(Engine& engine, const EngineOptions& options, CacheOptions cache)
      : engine_(engine), options_(options), cache_(cache) {}

  // Begins afresh, with room for `room` tokens. If `stored` is given, its cache types are taken,
  // and its RoPE factors too where they allow that much room.
  void start(uint32_t room, const StoredState* stored);
  // From now until the next `start`, records the surprisals of appended tokens, where those of all
  // before them are known. That takes the logits of every token, which a server does not give. Call
  // it after `start`.
  void record_surprisals() {
    if (engine_.gives_logits()) record_.emplace();
  }
  // Returns whether the session's keys have the RoPE factors of this context, as far as is known.
  // Call it after `start`.
  bool has_factors_of(const StoredState& stored) const;
  // Returns the largest context into which the session's RoPE factors let it be restored.
  uint32_t most_tokens_after(const StoredState& stored) const;
  // Loads the session's first `count` tokens into the engine, after the calls above. `count` must
  // be what StoredState::restorable allows, and not 0.
  void restore(SessionReader& reader, const StoredState& stored, uint32_t count,
               StateUse use = StateUse::kReal);
  // Goes back to a file that `save` gave, whose rows may have been changed since.
  void load_trial(ByteView file);

  // Runs the tokens through the model. `on_batch` is told how many each batch had. The last call
  // before `generate` must say that it `ends_prompt`.
  void append(std::span<const Token> tokens, const std::function<void(size_t)>& on_batch,
              bool ends_prompt = false);
  // Returns up to `most` tokens that the model draws, and appends all but the last.
  std::vector<Token> generate(const SamplingOptions& options, uint32_t most,
                              const std::function<void(std::string_view)>& on_text);

  // These append the tokens too. A server needs a request for each prediction, and is asked only
  // after every `stride`-th token.
  Predictions predict(std::span<const Token> tokens, size_t stride = 1);
  std::vector<float> logits_after(std::span<const Token> tokens);
  std::vector<PlaneGradient> probe(std::span<const Token> tokens, float temperature,
                                   const LinearAlgebra& algebra);

  // Returns the size of a batch. llama.cpp would cut a larger one into these anyway, and between
  // them the work can be stopped.
  size_t batch_tokens() const {
    return std::min(options_.micro_batch_tokens, options_.batch_tokens);
  }
  // Returns the fewest tokens of a restored trial. A server computes a sliding window again unless
  // that has moved on.
  uint32_t least_trial_tokens() const {
    return engine_.gives_logits() || options_.full_window || engine_.window() == 0
               ? 0
               : engine_.window() + 2;
  }
  Engine& engine() { return engine_; }
  std::span<const Token> tokens() const { return tokens_; }
  Origin origin() const { return origin_; }
  Rotation rotation() const;
  // The factors are unknown if any rows were restored whose factors were never recorded.
  RopeFactors rope_factors() const { return rope_factors_; }
  Surprisals surprisals() const { return record_ ? record_->surprisals() : Surprisals(); }

  // Returns the slot file that llama-server would save now. It is valid until the next call that
  // starts or saves.
  ByteView save();

 private:
  RopeFactors likely_factors(const StoredState& stored) const;
  uint32_t context_size(uint32_t room, const StoredState* stored) const;
  const EngineDialect& dialect();
  void resume_record(const StoredState& stored, ByteView state);

  Engine& engine_;
  const EngineOptions& options_;
  CacheOptions cache_;
  std::optional<ContextOptions> context_;
  std::optional<EngineDialect> dialect_;
  std::vector<Token> tokens_;
  std::optional<SurprisalRecord> record_;
  Origin origin_ = Origin::kComputed;
  RopeFactors rope_factors_ = RopeFactors::kUnknown;
  Scratch<uint8_t> buffer_;
};

}  // namespace kvtrie
