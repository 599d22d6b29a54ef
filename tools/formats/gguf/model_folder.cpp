#include "tools/formats/gguf/model_folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numbers>

#include "codec/train/frame_choice.h"
#include "tools/formats/text/text_file.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr double kLargestSetting = 1e12;
constexpr double kUsualBase = 10000;
constexpr uint64_t kWidestHead = 8192;

// Returns the number under the first of the keys that the config has, or 0.
double number(const Json& config, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (config.contains(key) && config[key].is_number())
      return std::clamp(config[key].get<double>(), 0.0, kLargestSetting);
  }
  return 0;
}

std::string word(const Json& config, const char* key) {
  return config.contains(key) && config[key].is_string() ? config[key].get<std::string>() : "";
}

// Llama 3 slows the pairs that turn seldom in its first context, and blends those between.
std::vector<float> llama3_factors(const Json& rope, double base, uint32_t channels) {
  const double low = number(rope, {"low_freq_factor"});
  const double high = std::max(number(rope, {"high_freq_factor"}), low + 1e-6);
  std::vector<float> factors;
  for (const double radians : rope_radians(base, channels)) {
    const double circles =
        number(rope, {"original_max_position_embeddings"}) * radians / (2 * std::numbers::pi);
    const double spared = std::clamp((circles - low) / (high - low), 0.0, 1.0);
    factors.push_back(
        static_cast<float>(1 / std::lerp(1 / std::max(number(rope, {"factor"}), 1.0), 1, spared)));
  }
  return factors;
}

void read_settings(const Json& config, GgufModel& model) {
  const auto set = [&](const char* key, double value) {
    if (value > 0) model.numbers[key] = {static_cast<uint64_t>(value)};
  };
  const auto set_real = [&](const char* key, double value) {
    set(key, std::bit_cast<uint32_t>(static_cast<float>(value)));
  };
  set("block_count", number(config, {"num_hidden_layers", "n_layer"}));
  set("embedding_length", number(config, {"hidden_size", "n_embd"}));
  set("attention.head_count", number(config, {"num_attention_heads", "n_head"}));
  set("attention.head_count_kv", number(config, {"num_key_value_heads"}));
  set("attention.key_length", number(config, {"head_dim"}));
  set("context_length", number(config, {"max_position_embeddings", "n_positions"}));
  if (!config.contains("use_sliding_window") || config["use_sliding_window"] != false)
    set("attention.sliding_window", number(config, {"sliding_window"}));
  model.vocabulary = static_cast<uint64_t>(number(config, {"vocab_size"}));

  const Json none = Json::object();
  const Json* found = &none;
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (config.contains(key) && config[key].is_object()) found = &config[key];
  }
  const Json& rope = found->contains("full_attention") ? (*found)["full_attention"] : *found;
  const double given = std::max(number(rope, {"rope_theta"}), number(config, {"rope_theta"}));
  const double base = given > 0 ? given : kUsualBase;
  set_real("rope.freq_base", given);
  set_real("rope.freq_base_swa", found->contains("sliding_attention")
                                     ? number((*found)["sliding_attention"], {"rope_theta"})
                                     : number(config, {"rope_local_base_freq"}));
  const uint64_t head = model.number(
      "attention.key_length", model.number("embedding_length") /
                                  std::max<uint64_t>(model.number("attention.head_count"), 1));
  const double share = std::max(number(rope, {"partial_rotary_factor"}),
                                number(config, {"partial_rotary_factor", "rotary_pct"}));
  const auto rope_channels = static_cast<uint32_t>(
      static_cast<double>(std::min(head, kWidestHead)) * (share > 0 ? std::min(share, 1.0) : 1));
  set("rope.dimension_count", rope_channels);
  const std::string scaling = word(rope, rope.contains("rope_type") ? "rope_type" : "type");
  if (scaling == "llama3")
    return model.rope_factors.push_back(llama3_factors(rope, base, rope_channels));
  if (scaling != "default") model.rope_scaling = scaling;
  set_real("rope.scaling.factor", number(rope, {"factor"}));
  set("rope.scaling.original_context_length", number(rope, {"original_max_position_embeddings"}));
}

using Words = std::initializer_list<std::string_view>;

bool has_any(std::string_view key, Words words) {
  return std::ranges::any_of(words,
                             [&](auto word) { return key.find(word) != std::string_view::npos; });
}

// Returns whether a setting is switched on whose key has one of these words. Each architecture
// names its settings itself, so only such words are common to them.
bool mentions(const Json& config, Words words) {
  return std::ranges::any_of(config.get_ref<const Json::object_t&>(), [&](const auto& entry) {
    const Json& value = entry.second;
    return has_any(entry.first, words) && !value.empty() && value != false && value != 0;
  });
}

// Returns the numbers, also those in lists, of the settings whose keys have one of these words.
std::set<uint64_t> numbers_mentioning(const Json& config, Words words) {
  std::set<uint64_t> found;
  for (const auto& [key, value] : config.get_ref<const Json::object_t&>()) {
    if (!has_any(key, words)) continue;
    // The library iterates over a lone value as over a list of it.
    for (const Json& each : value) {
      if (each.is_number_unsigned()) found.insert(each.get<uint64_t>());
    }
  }
  return found;
}

// transformers leaves a setting out of a nested config if it has its class's default, which is not
// known here. In any other config, heads that are not described are the plain ones.
CacheBounds read_bounds(const Json& config, bool is_nested, const GgufModel& model) {
  CacheBounds bounds;
  if (const uint64_t layers = model.number("block_count"); layers != 0) {
    if (!mentions(config, {"kv_shar", "share_kv", "shared_kv", "kv_source"}))
      bounds.fewest_layers = layers;
    if (!mentions(config, {"loop", "ut_steps", "_cycles", "recurrence"}))
      bounds.most_layers = layers;
  }
  bounds.has_indexer = mentions(config, {"index_", "indexer"});
  if (mentions(config, {"per_layer_config", "block_configs"})) return bounds;

  const uint64_t heads = model.number("attention.head_count");
  const bool states_count = number(config, {"num_key_value_heads"}) != 0;
  if (states_count || (!is_nested && heads != 0)) {
    bounds.head_counts =
        numbers_mentioning(config, {"key_value_heads", "kv_head", "head_kv", "query_group"});
    if (!states_count) bounds.head_counts.insert(heads);
    if (mentions(config, {"multi_query"})) bounds.head_counts.insert(1);
  }
  const bool states_size = number(config, {"head_dim"}) != 0;
  const uint64_t plain_size = heads != 0 ? model.number("embedding_length") / heads : 0;
  if (states_size || (!is_nested && plain_size != 0)) {
    bounds.head_sizes =
        numbers_mentioning(config, {"head_dim", "head_size", "kv_channels", "d_kv"});
    if (!states_size) bounds.head_sizes.insert(plain_size);
  }
  const auto size = [&](const char* key) { return static_cast<uint64_t>(number(config, {key})); };
  bounds.allow_latent(size("kv_lora_rank"), size("qk_rope_head_dim"), heads,
                      size("qk_nope_head_dim") + size("qk_rope_head_dim"));
  return bounds;
}

}  // namespace

GgufModel read_model_config(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  if (std::error_code ignored; !fs::exists(path, ignored))
    fail(ErrorKind::kUnsupported,
         "{} has no config.json; give a model's GGUF file, or its Hugging Face folder",
         folder.string());
  constexpr int kDeepest = 64;  // printing it recurses
  Json config = Json::parse(
      read_text_file(path), [](int depth, auto, auto&) { return depth < kDeepest; }, false);
  if (!config.is_object()) fail(ErrorKind::kUnsupported, "{} is no JSON object", path.string());
  for (const char* key : {"_name_or_path", "transformers_version"}) config.erase(key);
  GgufModel model{.architecture = word(config, "model_type"), .is_folder = true};
  model.header_digest = digest_of(bytes_of(config.dump()));
  const bool is_nested = config.contains("text_config") && config["text_config"].is_object();
  const Json& text = is_nested ? config["text_config"] : config;
  read_settings(text, model);
  model.folder_bounds = read_bounds(text, is_nested, model);
  return model;
}

std::vector<fs::path> weight_files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const char* extension : {".safetensors", ".bin"}) {
    for (const fs::path& path : fs::directory_iterator(folder)) {
      if (path.extension() == extension && path.filename() != "training_args.bin")
        files.push_back(path);
    }
    if (!files.empty()) return files;
  }
  fail(ErrorKind::kUnsupported, "{} has no weights in .safetensors or .bin files", folder.string());
}

}  // namespace kvtrie
