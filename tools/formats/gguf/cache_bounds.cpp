#include "tools/formats/gguf/cache_bounds.h"

#include <algorithm>

#include "tools/formats/gguf/gguf_model.h"

namespace kvtrie {
namespace {

// llama.cpp gives Gemma 3n this many layers of cache, whatever its file says (models/gemma3n.cpp).
constexpr uint64_t kGemma3nCachedLayers = 20;

// Returns the setting's values, of which there may be one for each layer, or none.
std::span<const uint64_t> list_of(const GgufModel& model, std::string_view key) {
  const auto found = model.numbers.find(key);
  return found != model.numbers.end() ? found->second : std::span<const uint64_t>();
}

// Settings are u32 in llama.cpp. Cutting them to that keeps their products inside 64 bits.
uint64_t setting(const GgufModel& model, std::string_view key) {
  return std::min<uint64_t>(model.number(key), UINT32_MAX);
}

// Each pass of a loop has its own K and V (llama.cpp's models/nanbeige.cpp and inkling2-loop.cpp).
uint64_t most_layers(const GgufModel& model, uint64_t blocks) {
  if (const uint64_t loops = setting(model, "num_loops"); loops != 0) return blocks * loops;
  if (const uint64_t passes = setting(model, "loop.count"); passes != 0) {
    const uint64_t end = std::min(setting(model, "loop.end"), blocks);
    return blocks + (passes - 1) * (end - std::min(setting(model, "loop.start"), end));
  }
  const auto tells_of_loop = [](const auto& entry) {
    return entry.first.find("loop") != std::string::npos;
  };
  if (std::ranges::any_of(model.numbers, tells_of_loop)) return UINT64_MAX;
  // Granite Switch keeps its router's state in one more layer (models/granite-switch.cpp).
  return blocks + (model.architecture == "graniteswitch" ? 1 : 0);
}

// No cache is kept for a layer that only drafts tokens, has no attention, or reads another's.
uint64_t fewest_layers(const GgufModel& model, uint64_t blocks) {
  // This setting lists the layers that others read, and does not say how many sections hold them.
  if (!list_of(model, "attention.kv_source_layers").empty()) return 0;
  uint64_t without =
      setting(model, "nextn_predict_layers") + setting(model, "attention.shared_kv_layers") +
      static_cast<uint64_t>(std::ranges::count(list_of(model, "attention.head_count_kv"), 0U));
  const std::span<const uint64_t> sources = list_of(model, "attention.kv_source_map");
  for (size_t layer = 0; layer < sources.size(); ++layer)
    without += sources[layer] != layer ? 1 : 0;
  // One number stands for every layer's source.
  if (sources.size() == 1) without += blocks - 1;
  const uint64_t layers = blocks - std::min(without, blocks);
  return model.architecture == "gemma3n" ? std::min(layers, kGemma3nCachedLayers) : layers;
}

}  // namespace

// transformers and mlx-lm keep the latent as K and the part that has RoPE as V, while llama.cpp
// keeps both in K. The earlier releases of all three keep the expanded heads.
void CacheBounds::allow_latent(uint64_t rank, uint64_t rope_size, uint64_t heads,
                               uint64_t head_size) {
  if (rank != 0) latent_widths.insert({rank, rank + rope_size, heads * head_size});
}

bool CacheBounds::allows_key_width(uint64_t width) const {
  if (latent_widths.contains(width)) return true;
  const auto divides = [&](uint64_t part) { return part == 0 ? width == 0 : width % part == 0; };
  if (head_counts.empty()) return head_sizes.empty() || std::ranges::any_of(head_sizes, divides);
  return std::ranges::any_of(head_counts, [&](uint64_t count) {
    return divides(count) &&
           (count == 0 || head_sizes.empty() || head_sizes.contains(width / count));
  });
}

CacheBounds cache_bounds(const GgufModel& model) {
  if (model.is_folder) return model.folder_bounds;
  CacheBounds bounds;
  if (const uint64_t blocks = setting(model, "block_count"); blocks != 0) {
    bounds.fewest_layers = fewest_layers(model, blocks);
    bounds.most_layers = most_layers(model, blocks);
  }
  bounds.has_indexer = model.number("attention.indexer.head_count") != 0 ||
                       model.number("attention.indexer.key_length") != 0;

  const std::span<const uint64_t> heads = list_of(model, "attention.head_count");
  const std::span<const uint64_t> kv_heads = list_of(model, "attention.head_count_kv");
  for (const uint64_t count : kv_heads.empty() ? heads : kv_heads) bounds.head_counts.insert(count);
  const uint64_t head_size = setting(model, "attention.key_length");
  if (head_size != 0) bounds.head_sizes.insert(head_size);
  for (const uint64_t count : heads) {
    if (head_size == 0 && count != 0)
      bounds.head_sizes.insert(model.number("embedding_length") / count);
  }
  if (const uint64_t size = model.number("attention.key_length_swa"); size != 0)
    bounds.head_sizes.insert(size);

  const uint64_t rope_size = setting(model, "rope.dimension_count");
  const uint64_t head_count = setting(model, "attention.head_count");
  const uint64_t expanded = setting(model, "attention.key_length_mla");
  bounds.allow_latent(setting(model, "attention.kv_lora_rank"), rope_size, head_count,
                      expanded != 0 ? expanded : head_size);
  bounds.allow_latent(setting(model, "attention.kv_lora_rank_swa"), rope_size, head_count,
                      setting(model, "attention.key_length_mla_swa"));
  return bounds;
}

}  // namespace kvtrie
