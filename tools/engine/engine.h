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

// What decides the layout of a context's state.
struct ContextOptions {
  uint32_t tokens = 0;
  int32_t key_type = 1;  // ggml's ids
  int32_t value_type = 1;
  std::optional<bool> flash_attention;
  bool rotation = true;

  bool operator==(const ContextOptions&) const = default;
};

// llama.cpp's defaults.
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

// A model in llama.cpp, with one sequence. It lives in a module that is loaded on first use, since
// libllama and its backends take longer to load than most commands take to run.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual uint32_t state_version() const = 0;
  virtual uint32_t vocabulary() const = 0;
  virtual uint32_t trained_tokens() const = 0;
  virtual bool extends_positions() const = 0;
  // 0 unless the model has a sliding window.
  virtual uint32_t window() const = 0;

  // `at_start` adds the tokens that begin a text.
  virtual std::vector<Token> tokenize(std::string_view text, bool at_start) const = 0;
  // Tokens such as the end of a turn have text only with `special`.
  virtual std::string text_of(Token token, bool special) const = 0;
  virtual bool ends_reply(Token token) const = 0;
  virtual std::string format_chat(std::span<const ChatMessage> messages, bool open_reply) const = 0;

  // The rest need an open context.
  virtual void open_context(const ContextOptions& options) = 0;
  virtual void clear() = 0;
  // At most a batch.
  virtual void decode(std::span<const Token> tokens) = 0;
  // As `decode`, and gives the logits after each token. Valid until the next call.
  virtual std::span<const float> predict(std::span<const Token> tokens) = 0;
  // Runs the last token again, for the logits after it, and leaves a state that is of no more use.
  // Empty if the state cannot be rewound.
  virtual std::span<const float> predict_again(Token last, uint32_t position) = 0;
  // As `decode`, for at most a micro-batch after so many tokens. It gives what planes it can reach,
  // for labels that are drawn at that temperature.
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

// The module's one exported function, "kvtrie_make_engine".
using MakeEngine = Engine*(const EngineOptions&);

// Throws if this build has no engine.
std::unique_ptr<Engine> load_engine(const EngineOptions& options);

}  // namespace kvtrie
