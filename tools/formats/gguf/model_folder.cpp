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

// Under the first of the keys that it has, or 0.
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
  const auto turned = static_cast<uint32_t>(static_cast<double>(std::min(head, kWidestHead)) *
                                            (share > 0 ? std::min(share, 1.0) : 1));
  set("rope.dimension_count", turned);
  const std::string scaling = word(rope, rope.contains("rope_type") ? "rope_type" : "type");
  if (scaling == "llama3") return model.rope_factors.push_back(llama3_factors(rope, base, turned));
  if (scaling != "default") model.rope_scaling = scaling;
  set_real("rope.scaling.factor", number(rope, {"factor"}));
  set("rope.scaling.original_context_length", number(rope, {"original_max_position_embeddings"}));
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
  read_settings(config.contains("text_config") ? config["text_config"] : config, model);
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
