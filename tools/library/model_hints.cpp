#include "tools/library/model_hints.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kvtrie {
namespace {

constexpr float kUsualBase = 10000;

// To llama.cpp, a flag of 0 or less is one that was not given.
double positive_or(std::optional<float> flag, double otherwise) {
  return flag.value_or(0) > 0 ? flag.value_or(0) : otherwise;
}

double setting(const GgufModel& model, std::string_view key, double otherwise) {
  return positive_or(model.real(key, 0), otherwise);
}

uint32_t size_setting(const GgufModel& model, std::string_view key, uint64_t otherwise) {
  return static_cast<uint32_t>(
      std::min<uint64_t>(model.number(key, otherwise), kMaxPredictedWidth));
}

// Linear scaling slows every pair. YaRN spares those that turn often within the original context.
void scale(const GgufModel& model, const RopeOptions& flags, double base,
           std::vector<double>& radians) {
  const std::string scaling = flags.scaling.value_or(model.rope_scaling);
  if (scaling == "none") return;
  const double slowed = positive_or(
      flags.freq_scale,
      1 / setting(model, "rope.scaling.factor", setting(model, "rope.scale_linear", 1)));
  const double spared = flags.yarn_ext_factor.value_or(-1) >= 0 ? flags.yarn_ext_factor.value_or(0)
                        : scaling == "yarn"                     ? 1
                                                                : 0;
  const double context = positive_or(
      flags.yarn_orig_ctx, static_cast<double>(model.number("rope.scaling.original_context_length",
                                                            model.number("context_length", 1))));
  const auto pairs = static_cast<double>(radians.size());
  const auto pair_that_turns = [&](double circles) {
    return pairs * std::log(context / (2 * std::numbers::pi * circles)) / std::log(base);
  };
  const double fast =
      positive_or(flags.yarn_beta_fast, setting(model, "rope.scaling.yarn_beta_fast", 32));
  const double slow =
      positive_or(flags.yarn_beta_slow, setting(model, "rope.scaling.yarn_beta_slow", 1));
  const double first = std::max(std::floor(pair_that_turns(fast)), 0.0);
  const double last = std::min(std::ceil(pair_that_turns(slow)), 2 * pairs - 1);
  for (size_t pair = 0; pair < radians.size(); ++pair) {
    const double along = (static_cast<double>(pair) - first) / std::max(last - first, 1e-3);
    radians[pair] *=
        std::lerp(slowed, 1, spared == 0 ? 0 : spared * (1 - std::clamp(along, 0.0, 1.0)));
  }
}

}  // namespace

ModelHints hints_of(const GgufModel& model, const RopeOptions& flags) {
  const uint64_t heads = std::max<uint64_t>(model.number("attention.head_count"), 1);
  uint32_t head =
      size_setting(model, "attention.key_length", model.number("embedding_length") / heads);
  const uint32_t rope_channels = size_setting(model, "rope.dimension_count", head);
  const uint32_t latent = size_setting(model, "attention.kv_lora_rank", 0);
  ModelHints hints{.kv_heads = size_setting(model, "attention.head_count_kv", heads)};

  const double base = positive_or(flags.freq_base, setting(model, "rope.freq_base", kUsualBase));
  RotaryEmbedding usual{.head = head, .first = 0, .radians = rope_radians(base, rope_channels)};
  scale(model, flags, base, usual.radians);
  // MLA stores a latent and then the channels that have RoPE, or, in its older form, heads that end
  // in them.
  if (latent != 0) {
    usual.first = head - std::min(head, rope_channels);
    hints.ropes.push_back(
        {.head = latent + rope_channels, .first = latent, .radians = usual.radians});
  }
  for (const std::vector<float>& factors : model.rope_factors) {
    RotaryEmbedding& rope = hints.ropes.emplace_back(usual);
    for (size_t pair = 0; pair < std::min(factors.size(), rope.radians.size()); ++pair)
      rope.radians[pair] /= factors[pair];
  }
  if (model.rope_factors.empty()) hints.ropes.push_back(usual);

  if (model.number("attention.sliding_window") != 0) {
    head = size_setting(model, "attention.key_length_swa", head);
    hints.ropes.push_back({.head = head,
                           .first = 0,
                           .radians = rope_radians(setting(model, "rope.freq_base_swa", kUsualBase),
                                                   size_setting(model, "rope.dimension_count_swa",
                                                                std::min(rope_channels, head)))});
  }
  return hints;
}

}  // namespace kvtrie
