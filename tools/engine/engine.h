#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codec/train/sensitivity.h"
#include "format/records/cache_layout.h"
#include "tools/engine/predictions.h"
#include "tools/formats/text/chat_file.h"
#include "tools/formats/text/text_file.h"
#include "tools/library/model_settings.h"

namespace kvtrie {

struct EngineOptions {
  std::string model;
  std::vector<Adapter> adapters;
  RopeOptions rope;
  int threads = 1;
  std::optional<int> gpu_layers;
  uint32_t batch_tokens = 2048;
  uint32_t micro_batch_tokens = 512;
  bool full_window = false;
  bool verbose = false;
  bool probed = false;  // `probe` will be called
};

// These options decide the layout of a context's state.
struct ContextOptions {
  uint32_t tokens = 0;
  int32_t key_type = 1;  // ggml's ids
  int32_t value_type = 1;
  std::optional<bool> flash_attention;
  bool rotation = true;

  bool operator==(const ContextOptions&) const = default;
};

// The defaults here are llama.cpp's.
struct SamplingOptions {
  float temperature = 0.8F;
  int top_k = 40;
  float top_p = 0.95F;
  float min_p = 0.05F;
  float repeat_penalty = 1;
  int repeat_last_n = 64;
  uint32_t seed = UINT32_MAX;  // stands for a random one
  bool ignore_end = false;
};

struct GenerationListener {
  // A piece of text may end in the middle of a character.
  std::function<void(std::string_view)> on_text;
  // This is told of each token that has been added to the cache, with the logits after it if the
  // engine gives those.
  std::function<void(Token, std::span<const float> logits)> on_run;
};

// A trial's rows may have been changed on purpose, so nothing but measuring may ever use them.
enum class StateUse : uint8_t { kReal, kTrial };

// An engine is a model in llama.cpp, with one sequence. linked/ has one in a module that is loaded
// on first use, since libllama and its backends take longer to load than most commands take to run.
// server/ has one that drives a llama-server.
class Engine {
 public:
  virtual ~Engine() = default;

  // Only an engine that gives logits has `predict`, `predict_again` and `probe`, and only one that
  // gives none has `predict_likeliest`.
  virtual bool gives_logits() const = 0;
  virtual uint32_t vocabulary() const = 0;
  virtual uint32_t trained_tokens() const = 0;
  virtual bool extends_positions() const = 0;
  // Returns the size of the model's sliding window, or 0 if it has none.
  virtual uint32_t window() const = 0;

  // `at_start` adds the tokens that begin a text.
  virtual std::vector<Token> tokenize(std::string_view text, bool at_start) const = 0;
  // Tokens such as the end of a turn have text only with `special`.
  virtual std::string text_of(Token token, bool special) const = 0;
  virtual std::string format_chat(const Chat& chat) const = 0;

  // Returns the only context that the engine can open, if it has no choice.
  virtual std::optional<ContextOptions> fixed_context() { return std::nullopt; }

  // The functions after this one need an open context.
  virtual void open_context(const ContextOptions& options) = 0;
  virtual void clear() = 0;
  // Runs the tokens, which are at most a batch, and adds them to the cache.
  virtual void decode(std::span<const Token> tokens) = 0;
  // Works as `decode` does, for the last batch before `generate`.
  virtual void decode_prompt_end(std::span<const Token> tokens) { decode(tokens); }
  // Works as `decode` does, and returns the logits after each token, which are valid until the next
  // call.
  virtual std::span<const float> predict(std::span<const Token> /*tokens*/) { return {}; }
  // Runs any number of tokens, and returns what is predicted after every `stride`-th.
  virtual std::vector<LikeliestTokens> predict_likeliest(std::span<const Token> /*tokens*/,
                                                         size_t /*stride*/) {
    return {};
  }
  // Runs the last token again, for the logits after it, and leaves a state that is of no more use.
  // Returns nothing if the state cannot be rewound.
  virtual std::span<const float> predict_again(Token /*last*/, uint32_t /*position*/) { return {}; }
  // Works as `decode` does, for at most a micro-batch that follows `context` tokens. Returns the
  // gradients of the planes that it can reach, for labels that are drawn at `temperature`.
  virtual std::vector<PlaneGradient> probe(std::span<const Token> /*tokens*/, size_t /*context*/,
                                           float /*temperature*/,
                                           const LinearAlgebra& /*algebra*/) {
    return {};
  }
  // Lets its threads sleep at once, where they would spin for a while and hold up other work.
  virtual void rest() {}
  // A state is saved by these three, in this order.
  virtual size_t state_bytes() = 0;
  virtual uint32_t state_version() const = 0;
  virtual void save_state(ByteSpan state) = 0;
  virtual void load_state(ByteView state, std::span<const Token> tokens, StateUse use) = 0;
  // Draws up to `most` tokens, which must not be 0, after those of `history` that the cache holds.
  // Returns them, having run all but the last.
  virtual std::vector<Token> generate(const SamplingOptions& options,
                                      std::span<const Token> history, uint32_t most,
                                      const GenerationListener& listener) = 0;
};

// This is the type of the module's one exported function, "kvtrie_make_engine".
using MakeEngine = Engine*(const EngineOptions&);

// Returns whether this build has the module, or the environment names one.
bool has_linked_engine();
// Loads the module and the model.
std::unique_ptr<Engine> load_engine(const EngineOptions& options);

}  // namespace kvtrie
