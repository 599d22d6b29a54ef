#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codec/train/sensitivity.h"
#include "format/records/cache_layout.h"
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

// An engine is a model in llama.cpp, with one sequence. It lives in a module that is loaded on
// first use, since libllama and its backends take longer to load than most commands take to run.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual uint32_t state_version() const = 0;
  virtual uint32_t vocabulary() const = 0;
  virtual uint32_t trained_tokens() const = 0;
  virtual bool extends_positions() const = 0;
  // Returns the size of the model's sliding window, or 0 if it has none.
  virtual uint32_t window() const = 0;

  // `at_start` adds the tokens that begin a text.
  virtual std::vector<Token> tokenize(std::string_view text, bool at_start) const = 0;
  // Tokens such as the end of a turn have text only with `special`.
  virtual std::string text_of(Token token, bool special) const = 0;
  virtual bool ends_reply(Token token) const = 0;
  virtual std::string format_chat(std::span<const ChatMessage> messages, bool open_reply) const = 0;

  // The functions after this one need an open context.
  virtual void open_context(const ContextOptions& options) = 0;
  virtual void clear() = 0;
  // Runs the tokens, which are at most a batch, and adds them to the cache.
  virtual void decode(std::span<const Token> tokens) = 0;
  // Works as `decode` does, and returns the logits after each token, which are valid until the next
  // call.
  virtual std::span<const float> predict(std::span<const Token> tokens) = 0;
  // Runs the last token again, for the logits after it, and leaves a state that is of no more use.
  // Returns nothing if the state cannot be rewound.
  virtual std::span<const float> predict_again(Token last, uint32_t position) = 0;
  // Works as `decode` does, for at most a micro-batch that follows `context` tokens. Returns the
  // gradients of the planes that it can reach, for labels that are drawn at `temperature`.
  virtual std::vector<PlaneGradient> probe(std::span<const Token> tokens, size_t context,
                                           float temperature, const LinearAlgebra& algebra) = 0;
  // Lets its threads sleep at once, where they would spin for a while and hold up other work.
  virtual void rest() = 0;
  virtual size_t state_bytes() = 0;
  virtual void save_state(ByteSpan state) = 0;
  virtual void load_state(ByteView state) = 0;
  virtual void start_sampling(const SamplingOptions& options, std::span<const Token> history) = 0;
  virtual Token sample() = 0;
};

// This is the type of the module's one exported function, "kvtrie_make_engine".
using MakeEngine = Engine*(const EngineOptions&);

// Loads the module and the model. Throws if this build has no engine.
std::unique_ptr<Engine> load_engine(const EngineOptions& options);

}  // namespace kvtrie
