// safetensors and HDF5 are containers of named tensors. Their readers list the tensors as a
// TensorFile, and tensor_cache.h finds K, V and the tokens among those by name and shape.

#include "tools/formats/tensors/tensor_formats.h"

#include <algorithm>

#include "tools/formats/cache_format.h"
#include "tools/formats/tensors/safetensors.h"
#include "tools/formats/tensors/tensor_cache.h"

namespace kvtrie {
namespace {

void take_own_tokens(const Source& file, const Tensor& list, Import& result) {
  const std::optional<std::vector<int64_t>> ids = list.integers(file, kMaxRows);
  const auto is_token = [](int64_t id) { return id >= 0 && id <= INT32_MAX; };
  if (!ids || ids->empty() || !std::ranges::all_of(*ids, is_token) || result.is_batch ||
      result.positions().value_or(ids->size()) != ids->size()) {
    result.warning =
        "has a token list that is not one id for each of its positions, so it is stored without "
        "tokens";
    return;
  }
  result.give_tokens({ids->begin(), ids->end()}, {});
  if (list.dtype == "I32") result.layout.sections.front().planes.front().offset = list.offset;
}

}  // namespace

Import import_tensors(const Source& file, const TensorFile& content, const char* format) {
  const std::optional<TensorCache> mlx = read_mlx_cache(content, file);
  const TensorCache cache = mlx ? *mlx : read_plain_cache(content, file);
  Import result{.layout = layout_of(cache, content, file.size()),
                .info = {.format = format},
                .is_batch = cache.is_batch()};
  if (cache.tokens != nullptr) take_own_tokens(file, *cache.tokens, result);
  // The writer makes arrays of the gaps, and the layout must still be valid then.
  CacheLayout fullest = result.layout;
  for (const Extent gap : gaps_of(fullest))
    fullest.arrays.push_back({.offset = gap.offset, .size_bytes = gap.size_bytes});
  gaps_of(fullest);
  if (cache.layers.empty() && cache.states.empty())
    result.warning = "has no K and V that kvtrie knows by name and shape, so it shares no prefixes";
  return result;
}

namespace {

class SafetensorsFormat final : public CacheFormat {
 public:
  bool has_name(std::string_view name) const override { return name == kName; }

  std::optional<Import> import(const Source& file) const override {
    if (!looks_like_safetensors(file)) return std::nullopt;
    try {
      return import_tensors(file, read_safetensors(file), kName);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kCorrupt) throw;
      return Import::opaque(file, fmt::format("looks like safetensors, but {}", error.what()));
    }
  }

 private:
  static constexpr const char* kName = "safetensors";
};

}  // namespace

const CacheFormat& safetensors_format() {
  static const SafetensorsFormat format;
  return format;
}

}  // namespace kvtrie
