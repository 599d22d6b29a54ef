// safetensors and HDF5 are containers of named tensors. Their readers list the tensors as a
// TensorFile, and tensor_cache.h finds K, V and the tokens among those by name and shape.

#include <algorithm>

#include "tools/formats/cache_format.h"
#include "tools/formats/tensors/hdf5_file.h"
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
    result.warning =
        "has no K and V that kvtrie knows by name and shape, or only compressed ones, so it shares "
        "no prefixes";
  return result;
}

class TensorContainer final : public CacheFormat {
 public:
  using Recognise = bool (*)(const Source&);
  using Read = TensorFile (*)(const Source&);

  TensorContainer(const char* name, const char* title, Recognise recognise, Read read)
      : name_(name), title_(title), recognise_(recognise), read_(read) {}

  bool has_name(std::string_view name) const override { return name == name_; }

  std::optional<Import> import(const Source& file) const override {
    if (!recognise_(file)) return std::nullopt;
    try {
      return import_tensors(file, read_(file), name_);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kCorrupt) throw;
      return Import::opaque(file, fmt::format("looks like {}, but {}", title_, error.what()));
    }
  }

 private:
  const char* name_;
  const char* title_;
  Recognise recognise_;
  Read read_;
};

}  // namespace

const CacheFormat& hdf5_format() {
  static const TensorContainer format("hdf5", "HDF5", looks_like_hdf5, read_hdf5);
  return format;
}

const CacheFormat& safetensors_format() {
  static const TensorContainer format("safetensors", "safetensors", looks_like_safetensors,
                                      read_safetensors);
  return format;
}

}  // namespace kvtrie
