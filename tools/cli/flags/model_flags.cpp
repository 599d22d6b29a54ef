#include "tools/cli/flags/model_flags.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "tools/formats/gguf/fingerprint.h"
#include "tools/formats/gguf/gguf_weights.h"
#include "tools/formats/gguf/model_fit.h"

namespace kvtrie {
namespace {

constexpr float kLargest = 1e12F;
constexpr std::array kScalings{"none", "linear", "yarn"};

struct RopeFlag {
  const char* name;
  std::optional<float> RopeOptions::* field;
  const char* model_key;  // the GGUF setting that it overrides, if that is a plain float
};

constexpr std::array<RopeFlag, 7> kRopeFlags{{
    {"rope-freq-base", &RopeOptions::freq_base, "rope.freq_base"},
    {"rope-freq-scale", &RopeOptions::freq_scale, nullptr},
    {"yarn-orig-ctx", &RopeOptions::yarn_orig_ctx, nullptr},
    {"yarn-ext-factor", &RopeOptions::yarn_ext_factor, nullptr},
    {"yarn-attn-factor", &RopeOptions::yarn_attn_factor, nullptr},
    {"yarn-beta-fast", &RopeOptions::yarn_beta_fast, nullptr},
    {"yarn-beta-slow", &RopeOptions::yarn_beta_slow, nullptr},
}};

Adapter parse_scaled_adapter(const std::string& word) {
  const size_t colon = word.rfind(':');
  if (colon == std::string::npos)
    fail(ErrorKind::kInvalidArgument, "--lora-scaled takes FILE:SCALE, not '{}'", word);
  return {.path = word.substr(0, colon),
          .scale = static_cast<float>(
              Options::parse_number("lora-scaled", word.substr(colon + 1), -1e3, 1e3, false))};
}

}  // namespace

void ModelFlags::declare(Options& options) {
  options.text("model,m", "PATH", model_,
               "the model that the cache belongs to: a GGUF file, or a Hugging Face folder");
  options.values(
      "lora", "GGUF", [this](const std::string& path) { adapters_.push_back({.path = path}); },
      "an adapter in use");
  options.values(
      "lora-scaled", "GGUF:X",
      [this](const std::string& word) { adapters_.push_back(parse_scaled_adapter(word)); },
      "an adapter in use, at a scale");
  options.choice(
      "rope-scaling", {kScalings.begin(), kScalings.end()},
      [this](size_t i) { rope_.scaling = kScalings[i]; }, "as in llama.cpp");
  options.value(
      "rope-scale", "X",
      [this](const std::string& word) {
        rope_.freq_scale =
            1 / static_cast<float>(Options::parse_number("rope-scale", word, 1e-6, 1e6, false));
      },
      "as in llama.cpp");
  for (const RopeFlag& flag : kRopeFlags) {
    const bool is_count = flag.field == &RopeOptions::yarn_orig_ctx;
    options.number(flag.name, rope_.*flag.field, is_count ? 0 : -1.0F, is_count ? 1e9F : kLargest,
                   "as in llama.cpp");
  }
  options.choice(
      "rotation", {"off", "on"},
      [this](size_t i) { identity_.rotation = i == 0 ? Rotation::kOff : Rotation::kOn; },
      "whether a quantised cache is Hadamard-rotated, as it is since llama.cpp build 8619");
  options.number("kv-heads", identity_.kv_heads, 1U, 65536U,
                 "the number of KV heads, where no model tells it");
  options.flag("any-shape", any_shape_,
               "accept a cache whose shape does not seem to fit the model");
}

void ModelFlags::load(Context& context) {
  std::vector<std::string> settings;
  const Fingerprinted model =
      model_ ? fingerprint_model(*model_, context.runtime()) : Fingerprinted();
  for (const Adapter& adapter : adapters_) {
    const Digest fingerprint = fingerprint_model(adapter.path, context.runtime()).fingerprint;
    if (adapter.scale != 0)
      settings.push_back(fmt::format("lora={}*{}", to_hex(fingerprint), adapter.scale));
  }
  std::ranges::sort(settings);
  if (rope_.scaling) settings.push_back("rope-scaling=" + *rope_.scaling);
  for (const RopeFlag& flag : kRopeFlags) {
    const std::optional<float>& value = rope_.*flag.field;
    const bool is_models_own =
        value && flag.model_key != nullptr &&
        model.model.number(flag.model_key) == std::bit_cast<uint32_t>(*value);
    if (value && !is_models_own) settings.push_back(fmt::format("{}={}", flag.name, *value));
  }
  settings.insert(settings.end(), other_settings_.begin(), other_settings_.end());
  if (!model_) {
    if (!settings.empty())
      fail(ErrorKind::kInvalidArgument, "--lora and the RoPE flags need --model");
    return;
  }
  gguf_ = model.model;
  const ModelIdentity told = std::exchange(identity_, model.identity(*model_));
  identity_.settings = fmt::format("{}", fmt::join(settings, " "));
  identity_.rotation = told.rotation;
  if (told.kv_heads != 0) identity_.kv_heads = told.kv_heads;
  context.runtime().models.offer(
      {.identity = identity_, .open = [this] { return open_weights(); }});
}

ModelFlags ModelFlags::with_files(std::string model, std::vector<Adapter> adapters,
                                  std::vector<std::string> settings) const {
  ModelFlags other = *this;
  other.model_ = std::move(model);
  other.adapters_ = std::move(adapters);
  other.other_settings_ = std::move(settings);
  return other;
}

std::vector<std::string> ModelFlags::arguments() const {
  std::vector<std::string> words;
  std::vector<std::string> scaled(adapters_.size());
  std::ranges::transform(adapters_, scaled.begin(), [](const Adapter& adapter) {
    return fmt::format("{}:{}", adapter.path, adapter.scale);
  });
  if (!scaled.empty()) words = {"--lora-scaled", fmt::format("{}", fmt::join(scaled, ","))};
  if (rope_.scaling) words.insert(words.end(), {"--rope-scaling", *rope_.scaling});
  for (const RopeFlag& flag : kRopeFlags) {
    if (const std::optional<float>& value = rope_.*flag.field)
      words.insert(words.end(), {fmt::format("--{}", flag.name), fmt::format("{}", *value)});
  }
  return words;
}

std::unique_ptr<const ModelWeights> ModelFlags::open_weights() const {
  const std::string path = model_.value_or("");
  require_gguf();
  if (!other_settings_.empty()) refuse_to_run(path, "it takes no " + other_settings_.front());
  if (std::ranges::any_of(adapters_, [](const Adapter& adapter) { return adapter.scale != 0; }))
    refuse_to_run(path, "it takes no adapters");
  if (rope_.yarn_ext_factor.value_or(0) > 0) refuse_to_run(path, "its RoPE is scaled by yarn");
  return open_gguf_weights(path, {.scaling = rope_.scaling,
                                  .freq_base = rope_.freq_base.value_or(0),
                                  .freq_scale = rope_.freq_scale.value_or(0)});
}

ModelHints ModelFlags::hints() const {
  return gguf_ ? hints_of(*gguf_, rope_) : ModelHints{.kv_heads = identity_.kv_heads};
}

uint32_t ModelFlags::window() const {
  return gguf_ ? static_cast<uint32_t>(gguf_->number("attention.sliding_window")) : 0;
}

void ModelFlags::check_same(const SessionInfo& info) const {
  if (!model_ || !info.identity.is_known() || info.identity.is_same_model(identity_)) return;
  fail(ErrorKind::kModelMismatch,
       "'{}' was made by {}, and {} is {}; give the model, adapters and RoPE flags that made it",
       info.name, info.identity.describe(), *model_, identity_.describe());
}

void ModelFlags::apply_to(ModelIdentity& identity) const {
  ModelIdentity result = identity_.is_known() ? identity_ : identity;
  result.rotation =
      identity_.rotation != Rotation::kUnknown ? identity_.rotation : identity.rotation;
  if (identity_.kv_heads != 0) result.kv_heads = identity_.kv_heads;
  identity = std::move(result);
}

void ModelFlags::require_gguf() const {
  if (gguf_ && gguf_->is_folder) {
    fail(
        ErrorKind::kUnsupported,
        "{} is a folder, and only a GGUF file can be run here; the Python package runs such models",
        model_.value_or(""));
  }
}

void ModelFlags::check_fit(const CacheLayout& layout, std::string_view owner) const {
  if (gguf_ && !any_shape_) refuse_misfit(misfit(*gguf_, layout), owner, model_.value_or(""));
}

void ModelFlags::check_fit(const Import& import, std::string_view owner) const {
  import.llama ? check_fit(*import.llama, owner) : check_fit(import.layout, owner);
  check_tokens(import.tokens, owner);
}

void ModelFlags::check_fit(const LlamaState& state, std::string_view owner) const {
  if (gguf_ && !any_shape_) refuse_misfit(misfit(*gguf_, state), owner, model_.value_or(""));
  if (state.is_quantised() && identity_.rotation != Rotation::kUnknown &&
      state.rotation() != Rotation::kUnknown && identity_.rotation != state.rotation()) {
    fail(ErrorKind::kModelMismatch, "{} records another rotation; leave out --rotation", owner);
  }
}

void ModelFlags::check_tokens(std::span<const Token> tokens, std::string_view owner) const {
  if (gguf_) refuse_misfit(misfit(*gguf_, tokens), owner, model_.value_or(""));
}

void declare_trust(Options& options, std::optional<Origin>& trust, const char* help) {
  options.choice(
      "trust", {"computed", "imported", "lossy", "any"},
      [&trust](size_t i) { trust = static_cast<Origin>(i); }, help);
}

void declare_labels(Options& options, std::map<std::string, std::string>& labels) {
  options.values(
      "meta", "KEY=VALUE",
      [&labels](const std::string& word) {
        const size_t equals = word.find('=');
        if (equals == 0 || equals == std::string::npos)
          fail(ErrorKind::kInvalidArgument, "--meta takes KEY=VALUE, not '{}'", word);
        labels[word.substr(0, equals)] = word.substr(equals + 1);
      },
      "a label for the session");
}

void StoreFlags::declare(Options& options) {
  options.flag("replace", replace, "replace a session that has the same name and other bytes");
  declare_labels(options, labels);
  coding.declare(options);
}

}  // namespace kvtrie
