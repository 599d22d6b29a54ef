#include "tools/cli/flags/model_flags.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace kvtrie {
namespace {

constexpr float kLargest = 1e12F;
constexpr std::array kScalings{"none", "linear", "yarn"};

Adapter parse_scaled_adapter(const std::string& word) {
  const size_t colon = word.rfind(':');
  if (colon == std::string::npos)
    fail(ErrorKind::kInvalidArgument, "--lora-scaled takes FILE:SCALE, not '{}'", word);
  return {.path = word.substr(0, colon),
          .scale = static_cast<float>(
              Options::parse_number("lora-scaled", word.substr(colon + 1), -1e3, 1e3, false))};
}

}  // namespace

void declare_rope(Options& options, RopeOptions& rope) {
  options.choice(
      "rope-scaling", {kScalings.begin(), kScalings.end()},
      [&rope](size_t i) { rope.scaling = kScalings[i]; }, "as in llama.cpp");
  options.value(
      "rope-scale", "X",
      [&rope](const std::string& word) {
        rope.freq_scale =
            1 / static_cast<float>(Options::parse_number("rope-scale", word, 1e-6, 1e6, false));
      },
      "as in llama.cpp");
  for (const RopeSetting& flag : kRopeSettings) {
    const bool is_count = flag.field == &RopeOptions::yarn_orig_ctx;
    options.number(flag.name, rope.*flag.field, is_count ? 0 : -1.0F, is_count ? 1e9F : kLargest,
                   "as in llama.cpp");
  }
}

void ModelFlags::declare(Options& options) {
  options.text("model,m", "PATH", settings_.path,
               "the model that the cache belongs to: a GGUF file, or a Hugging Face folder");
  options.values(
      "lora", "GGUF",
      [this](const std::string& path) { settings_.adapters.push_back({.path = path}); },
      "an adapter in use");
  options.values(
      "lora-scaled", "GGUF:X",
      [this](const std::string& word) { settings_.adapters.push_back(parse_scaled_adapter(word)); },
      "an adapter in use, at a scale");
  declare_rope(options, settings_.rope);
  options.choice(
      "rotation", {"off", "on"},
      [this](size_t i) { settings_.rotation = i == 0 ? Rotation::kOff : Rotation::kOn; },
      "whether a quantised cache is Hadamard-rotated, as it is since llama.cpp build 8619");
  options.number("kv-heads", settings_.kv_heads, 1U, 65536U,
                 "the number of KV heads, where no model tells it");
  options.flag("any-shape", settings_.any_shape,
               "accept a cache whose shape does not seem to fit the model");
}

void ModelFlags::declare_reader(Options& options) {
  options.text("model,m", "PATH", settings_.path,
               "read the text with this model's vocabulary, where the archive has none");
}

const ModelSpec& ModelFlags::load(Context& context) {
  if (!is_given() && !arguments().empty())
    fail(ErrorKind::kInvalidArgument, "--lora and the RoPE flags need --model");
  spec_ = ModelSpec(settings_, context.runtime());
  spec_.offer_to(context.runtime());
  return spec_;
}

std::vector<std::string> ModelFlags::arguments() const {
  std::vector<std::string> words;
  std::vector<std::string> scaled(settings_.adapters.size());
  std::ranges::transform(settings_.adapters, scaled.begin(), [](const Adapter& adapter) {
    return fmt::format("{}:{}", adapter.path, adapter.scale);
  });
  if (!scaled.empty()) words = {"--lora-scaled", fmt::format("{}", fmt::join(scaled, ","))};
  if (settings_.rope.scaling)
    words.insert(words.end(), {"--rope-scaling", *settings_.rope.scaling});
  for (const RopeSetting& flag : kRopeSettings) {
    if (const std::optional<float>& value = settings_.rope.*flag.field)
      words.insert(words.end(), {fmt::format("--{}", flag.name), fmt::format("{}", *value)});
  }
  return words;
}

}  // namespace kvtrie
