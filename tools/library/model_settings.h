#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "format/records/model_identity.h"

namespace kvtrie {

// Each is llama.cpp's flag of that name; unset means the model's own value.
struct RopeOptions {
  std::optional<std::string> scaling;
  std::optional<float> freq_base;
  std::optional<float> freq_scale;
  std::optional<float> yarn_orig_ctx;
  std::optional<float> yarn_ext_factor;
  std::optional<float> yarn_attn_factor;
  std::optional<float> yarn_beta_fast;
  std::optional<float> yarn_beta_slow;
};

struct Adapter {
  std::string path;
  float scale = 1;
};

// The numbers among the RopeOptions, under the names that identities and llama.cpp give them.
struct RopeSetting {
  const char* name;
  std::optional<float> RopeOptions::* field;
  const char* model_key;  // The GGUF setting that it overrides, if that is a plain float.
};

constexpr std::array<RopeSetting, 7> kRopeSettings{{
    {"rope-freq-base", &RopeOptions::freq_base, "rope.freq_base"},
    {"rope-freq-scale", &RopeOptions::freq_scale, nullptr},
    {"yarn-orig-ctx", &RopeOptions::yarn_orig_ctx, nullptr},
    {"yarn-ext-factor", &RopeOptions::yarn_ext_factor, nullptr},
    {"yarn-attn-factor", &RopeOptions::yarn_attn_factor, nullptr},
    {"yarn-beta-fast", &RopeOptions::yarn_beta_fast, nullptr},
    {"yarn-beta-slow", &RopeOptions::yarn_beta_slow, nullptr},
}};

// What a user says of the model that a cache belongs to. All of it may be left out.
struct ModelSettings {
  std::optional<std::string> path;  // A GGUF file, or a Hugging Face folder.
  std::vector<Adapter> adapters;
  RopeOptions rope;
  // Anything else that changes a cache, such as a control vector, is known by its text.
  std::vector<std::string> others;
  Rotation rotation = Rotation::kUnknown;
  uint32_t kv_heads = 0;
  // This accepts a cache whose shape does not seem to fit the model.
  bool any_shape = false;
};

}  // namespace kvtrie
