// This file is the only code that includes llama.h.

#include <llama.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>

#include "codec/element_type.h"
#include "codec/error.h"
#include "format/os/library.h"
#include "format/os/this_process.h"
#include "tools/engine/engine.h"
#include "tools/engine/linked/backward.h"

namespace kvtrie {
namespace {

template <class T, void (*kFree)(T*)>
struct Free {
  void operator()(T* pointer) const { kFree(pointer); }
};
template <class T, void (*kFree)(T*)>
using Owned = std::unique_ptr<T, Free<T, kFree>>;

// llama.cpp reports causes only in its log. The first error since the last call is the cause.
class Log {
 public:
  static Log& instance() {
    static Log log;
    return log;
  }

  void start(bool verbose) {
    verbose_ = verbose;
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) { instance().add(level, text); },
        nullptr);
  }

  std::string take_error() {
    const std::scoped_lock lock(mutex_);
    error_.erase(error_.find_last_not_of('\n') + 1);
    return error_.empty() ? "its log tells why" : std::exchange(error_, {});
  }

 private:
  void add(ggml_log_level level, const char* text) {
    const std::scoped_lock lock(mutex_);
    if (verbose_) std::fputs(text, stderr);
    if (level == GGML_LOG_LEVEL_ERROR && error_.empty()) error_ = text;
  }

  std::mutex mutex_;
  std::string error_;
  bool verbose_ = false;
};

[[noreturn]] void fail_in_engine(std::string_view action) {
  fail(ErrorKind::kUnsupported, "llama.cpp cannot {}: {}", action, Log::instance().take_error());
}

// Calls fill(buffer, size), which returns the size that it needs, or minus that if it had too
// little.
template <class Buffer, class Fill>
Buffer fill_buffer(size_t guess, const Fill& fill) {
  Buffer buffer(guess, 0);
  const auto size = static_cast<size_t>(std::abs(fill(buffer.data(), static_cast<int32_t>(guess))));
  buffer.resize(size);
  if (size > guess) fill(buffer.data(), static_cast<int32_t>(size));
  return buffer;
}

// Later builds take the vocabulary's size first.
template <class Function>
llama_sampler* penalties(Function create, int32_t vocabulary, int32_t last_n, float penalty) {
  if constexpr (std::is_invocable_v<Function, int32_t, float, float, float>) {
    return create(last_n, penalty, 0, 0);
  } else {
    return create(vocabulary, last_n, penalty, 0, 0);
  }
}

// An older llama.cpp aborts on an id past its last, and a fork may have given the id to another
// type, so the linked one must know the type by its name.
ggml_type cache_type(int32_t id) {
  for (const ElementType type : kElementTypes) {
    const ElementTraits& wanted = traits(type);
    if (wanted.ggml_id == id &&
        (id >= GGML_TYPE_COUNT || wanted.name != ggml_type_name(static_cast<ggml_type>(id)))) {
      fail(ErrorKind::kUnsupported,
           "the llama.cpp that this kvtrie is linked with has no cache of type {}; that takes a "
           "newer llama.cpp",
           wanted.name);
    }
  }
  return static_cast<ggml_type>(id);
}

void apply_rope(const RopeOptions& rope, llama_context_params& params) {
  if (rope.scaling) {
    params.rope_scaling_type = *rope.scaling == "none"     ? LLAMA_ROPE_SCALING_TYPE_NONE
                               : *rope.scaling == "linear" ? LLAMA_ROPE_SCALING_TYPE_LINEAR
                                                           : LLAMA_ROPE_SCALING_TYPE_YARN;
  }
  params.rope_freq_base = rope.freq_base.value_or(params.rope_freq_base);
  params.rope_freq_scale = rope.freq_scale.value_or(params.rope_freq_scale);
  params.yarn_orig_ctx = static_cast<uint32_t>(rope.yarn_orig_ctx.value_or(0));
  params.yarn_ext_factor = rope.yarn_ext_factor.value_or(params.yarn_ext_factor);
  params.yarn_attn_factor = rope.yarn_attn_factor.value_or(params.yarn_attn_factor);
  params.yarn_beta_fast = rope.yarn_beta_fast.value_or(params.yarn_beta_fast);
  params.yarn_beta_slow = rope.yarn_beta_slow.value_or(params.yarn_beta_slow);
}

// Replaces the logits by the gradient of the log-likelihood of a token that is drawn from them.
void draw_gradient(std::span<float> logits, float temperature, std::mt19937& random) {
  const float top = std::ranges::max(logits);
  for (float& value : logits) value = std::exp(std::max((value - top) / temperature, -40.0F));
  const double total = std::reduce(logits.begin(), logits.end(), 0.0);
  double left = total * static_cast<double>(random()) * 0x1p-32;
  for (float& value : logits) {
    const bool drawn = left >= 0 && left < value;
    left -= value;
    value = (drawn ? 1.0F : 0) - static_cast<float>(value / total);
  }
}

class LlamaEngine final : public Engine {
 public:
  explicit LlamaEngine(const EngineOptions& options) : options_(options) {
    Log::instance().start(options.verbose);
    if (ggml_backend_reg_count() == 0) ggml_backend_load_all();
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = options.gpu_layers.value_or(params.n_gpu_layers);
    // Weights that are repacked for speed cannot be read back.
    params.use_extra_bufts = !options.probed;
    model_.reset(llama_model_load_from_file(options.model.c_str(), params));
    if (!model_) fail_in_engine("load " + options.model);
    vocabulary_ = llama_model_get_vocab(model_.get());
    if (llama_vocab_type(vocabulary_) == LLAMA_VOCAB_TYPE_NONE) {
      fail(ErrorKind::kUnsupported, "{} has no tokenizer", options.model);
    }
    for (const Adapter& adapter : options.adapters) {
      adapters_.push_back(
          llama_adapter_lora_init(model_.get(), adapter.path.c_str()));  // the model owns it
      if (adapters_.back() == nullptr) fail_in_engine("load " + adapter.path);
      scales_.push_back(adapter.scale);
    }
  }

  bool gives_logits() const override { return true; }
  uint32_t state_version() const override { return LLAMA_STATE_SEQ_VERSION; }
  uint32_t vocabulary() const override {
    return static_cast<uint32_t>(llama_vocab_n_tokens(vocabulary_));
  }
  uint32_t trained_tokens() const override {
    return static_cast<uint32_t>(llama_model_n_ctx_train(model_.get()));
  }
  bool extends_positions() const override {
    return llama_model_rope_type(model_.get()) != LLAMA_ROPE_TYPE_NONE ||
           llama_model_is_recurrent(model_.get()) || llama_model_is_hybrid(model_.get());
  }
  uint32_t window() const override {
    return static_cast<uint32_t>(llama_model_n_swa(model_.get()));
  }

  std::vector<Token> tokenize(std::string_view text, bool at_start) const override {
    return fill_buffer<std::vector<Token>>(text.size() + 8, [&](Token* tokens, int32_t size) {
      return llama_tokenize(vocabulary_, text.data(), static_cast<int32_t>(text.size()), tokens,
                            size, at_start, true);
    });
  }

  std::string text_of(Token token, bool special) const override {
    return fill_buffer<std::string>(32, [&](char* text, int32_t size) {
      return llama_token_to_piece(vocabulary_, token, text, size, 0, special);
    });
  }

  std::string format_chat(const Chat& chat) const override {
    std::vector<llama_chat_message> list;
    list.reserve(chat.messages.size());
    for (const ChatMessage& message : chat.messages)
      list.push_back({message.role.c_str(), message.content.c_str()});
    return fill_buffer<std::string>(0, [&](char* text, int32_t size) {
      const int32_t needed =
          llama_chat_apply_template(llama_model_chat_template(model_.get(), nullptr), list.data(),
                                    list.size(), chat.opens_reply, text, size);
      if (needed < 0) {
        fail(ErrorKind::kUnsupported,
             "libllama does not know the chat template of {}; give the formatted text instead",
             options_.model);
      }
      return needed;
    });
  }

  void open_context(const ContextOptions& options) override {
    context_.reset();
    llama_context_params params = llama_context_default_params();
    params.n_ctx = options.tokens;
    params.n_batch = options_.batch_tokens;
    params.n_ubatch = options_.micro_batch_tokens;
    params.n_threads = params.n_threads_batch = options_.threads;
    params.swa_full = options_.full_window;
    params.type_k = cache_type(options.key_type);
    params.type_v = cache_type(options.value_type);
    if (options.flash_attention) {
      params.flash_attn_type =
          *options.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    apply_rope(options_.rope, params);
    if (options_.probed) {
      params.cb_eval = observe;
      params.cb_eval_user_data = &tape_;
    }
    // llama.cpp has no other switch for it.
    set_environment("LLAMA_ATTN_ROT_DISABLE", options.rotation ? "0" : "1");
    context_.reset(llama_init_from_model(model_.get(), params));
    if (!context_) fail_in_engine(fmt::format("make a context of {} tokens", options.tokens));
    if (llama_get_memory(context_.get()) == nullptr)
      fail(ErrorKind::kUnsupported, "{} keeps no KV cache", options_.model);
    if (!adapters_.empty() && llama_set_adapters_lora(context_.get(), adapters_.data(),
                                                      adapters_.size(), scales_.data()) != 0) {
      fail_in_engine("apply the adapters");
    }
  }

  void clear() override { llama_memory_clear(llama_get_memory(context_.get()), false); }

  void decode(std::span<const Token> tokens) override { run(tokens, nullptr); }

  std::span<const float> predict(std::span<const Token> tokens) override {
    run(tokens, std::vector<int8_t>(tokens.size(), 1).data());
    return {llama_get_logits(context_.get()), tokens.size() * vocabulary()};
  }

  std::span<const float> predict_again(Token last, uint32_t position) override {
    llama_memory_t memory = llama_get_memory(context_.get());
    if (!llama_memory_seq_rm(memory, 0, static_cast<llama_pos>(position), -1) ||
        llama_memory_seq_pos_max(memory, 0) + 1 != static_cast<llama_pos>(position))
      return {};
    return predict({&last, 1});
  }

  std::vector<PlaneGradient> probe(std::span<const Token> tokens, size_t context, float temperature,
                                   const LinearAlgebra& algebra) override {
    tape_.emplace();
    const std::span<const float> logits = predict(tokens);
    Tape tape = *std::exchange(tape_, std::nullopt);
    Floats gradient(logits.begin(), logits.end());
    for (size_t at = 0; at < gradient.size(); at += vocabulary())
      draw_gradient(std::span(gradient).subspan(at, vocabulary()), temperature, random_);
    return backward(tape, gradient, context, algebra);
  }

  void rest() override {
    constexpr int kSoftPause = 1;
    // It is there if this llama.cpp was built with OpenMP.
    if (void* const pause = find_loaded_function("omp_pause_resource_all"))
      reinterpret_cast<int (*)(int)>(pause)(kSoftPause);
  }

  size_t state_bytes() override { return llama_state_seq_get_size(context_.get(), 0); }

  void save_state(ByteSpan state) override {
    if (llama_state_seq_get_data(context_.get(), state.data(), state.size(), 0) != state.size())
      fail_in_engine("save its state");
  }

  void load_state(ByteView state, std::span<const Token> /*tokens*/, StateUse /*use*/) override {
    if (llama_state_seq_set_data(context_.get(), state.data(), state.size(), 0) != state.size())
      fail_in_engine("load the state");
  }

  std::vector<Token> generate(const SamplingOptions& options, std::span<const Token> history,
                              uint32_t most, const GenerationListener& listener) override {
    start_sampling(options, history);
    for (std::vector<Token> tokens;;) {
      const Token token =
          tokens.emplace_back(llama_sampler_sample(sampler_.get(), context_.get(), -1));
      listener.on_text(text_of(token, false));
      if (tokens.size() == most || ends_reply(token)) return tokens;
      listener.on_run(token, predict({&token, 1}));
    }
  }

 private:
  bool ends_reply(Token token) const { return llama_vocab_is_eog(vocabulary_, token); }

  void start_sampling(const SamplingOptions& options, std::span<const Token> history) {
    sampler_.reset(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    const auto add = [&](llama_sampler* sampler) {
      llama_sampler_chain_add(sampler_.get(), sampler);
    };
    const auto size = static_cast<int32_t>(vocabulary());
    if (options.ignore_end) {
      std::vector<llama_logit_bias> biases;
      for (Token token = 0; token < size; ++token) {
        if (ends_reply(token)) biases.push_back({token, -INFINITY});
      }
      add(llama_sampler_init_logit_bias(size, static_cast<int32_t>(biases.size()), biases.data()));
    }
    add(penalties(llama_sampler_init_penalties, size, options.repeat_last_n,
                  options.repeat_penalty));
    if (options.temperature <= 0) {
      add(llama_sampler_init_greedy());
    } else {
      add(llama_sampler_init_top_k(options.top_k));
      add(llama_sampler_init_top_p(options.top_p, 1));
      add(llama_sampler_init_min_p(options.min_p, 1));
      add(llama_sampler_init_temp(options.temperature));
      add(llama_sampler_init_dist(options.seed));
    }
    for (const Token token : history) llama_sampler_accept(sampler_.get(), token);
  }

  // Runs a batch. If `wanted` is null, only the last token gets logits.
  void run(std::span<const Token> tokens, int8_t* wanted) {
    std::vector<Token> copy(tokens.begin(), tokens.end());
    llama_batch batch = llama_batch_get_one(copy.data(), static_cast<int32_t>(copy.size()));
    batch.logits = wanted;
    if (llama_decode(context_.get(), batch) != 0) fail_in_engine("run the model");
  }

  static bool observe(ggml_tensor* node, bool is_next, void* data) {
    std::optional<Tape>& tape = *static_cast<std::optional<Tape>*>(data);
    if (tape && is_next) tape->before(*node);
    if (tape && !is_next) tape->after(*node);
    return tape.has_value();
  }

  EngineOptions options_;
  std::optional<Tape> tape_;  // while a probe runs
  std::mt19937 random_;
  Owned<llama_model, llama_model_free> model_;
  const llama_vocab* vocabulary_ = nullptr;
  std::vector<llama_adapter_lora*> adapters_;
  std::vector<float> scales_;
  Owned<llama_context, llama_free> context_;
  Owned<llama_sampler, llama_sampler_free> sampler_;
};

}  // namespace
}  // namespace kvtrie

extern "C" kvtrie::Engine* kvtrie_make_engine(const kvtrie::EngineOptions& options) {
  return new kvtrie::LlamaEngine(options);
}
