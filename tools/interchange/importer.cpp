#include "tools/interchange/importer.h"

#include <algorithm>

#include "format/row_io.h"
#include "tools/interchange/hdf5_file.h"
#include "tools/interchange/safetensors.h"
#include "tools/interchange/tensor_cache.h"

namespace kvtrie {
namespace {

Import opaque(const Source& file, std::string_view why) {
  return {.layout = opaque_layout(file.size()),
          .info = {.format = "opaque"},
          .warning = fmt::format("{}, so pack stores it as opaque bytes", why)};
}

Import import_llama(const Source& file, LlamaState&& read) {
  Import result;
  const LlamaState& state = result.llama.emplace(std::move(read));
  result.layout = layout_of(state, file.size());
  result.tokens = gather_tokens(file, result.layout);
  result.info.format = state.format();
  result.info.identity.rotation = state.rotation();
  const std::vector<Section>& sections = result.layout.sections;
  if (sections.size() > 1 && !sections[1].sliding && sections[1].order.size() > 1)
    result.info.origin = Origin::kShifted;
  if (state.tail_bytes != 0) {
    result.warning = fmt::format(
        "ends in {} bytes of no known meaning, which are kept as opaque bytes", state.tail_bytes);
  }
  return result;
}

// The number of tokens that its rows have seen.
std::optional<uint32_t> length_of(const CacheLayout& layout) {
  std::optional<uint32_t> length;
  for (const Section& section : layout.sections)
    length = std::max(length.value_or(0), section.first_position + section.rows);
  return length;
}

void take_own_tokens(const Source& file, const Tensor& list, Import& result) {
  const std::optional<std::vector<int64_t>> ids = list.integers(file, kMaxRows);
  const auto is_token = [](int64_t id) { return id >= 0 && id <= INT32_MAX; };
  if (!ids || ids->empty() || !std::ranges::all_of(*ids, is_token) || result.is_batch ||
      length_of(result.layout).value_or(ids->size()) != ids->size()) {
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

}  // namespace

void Import::give_tokens(std::vector<Token> given, std::string_view owner) {
  const auto require = [&](bool holds, std::string_view otherwise) {
    if (!holds) fail(ErrorKind::kInvalidArgument, "{} {}", owner, otherwise);
  };
  if (layout.has_tokens)
    return require(given == tokens, "has other tokens of its own; give it none");
  require(info.format != "opaque", fmt::format("{}; give it no tokens", warning));
  require(!is_batch,
          "holds a batch of sequences, which one token list cannot describe; split it, or give it "
          "none");
  const size_t length = length_of(layout).value_or(given.size());
  require(
      given.size() == length && length != 0 && length <= kMaxRows,
      fmt::format("holds {} tokens, and the list has {}; give just those that the model has run",
                  length, given.size()));
  require(std::ranges::min(given) >= 0, "cannot have a token below 0");
  layout.sections.insert(layout.sections.begin(),
                         token_section(layout.size_bytes, static_cast<uint32_t>(length)));
  layout.has_tokens = true;
  tokens = std::move(given);
}

Import import_file(const Source& file) {
  LlamaReading reading = read_llama_state(file);
  if (reading.state) return import_llama(file, std::move(*reading.state));
  if (reading.cut_short) {
    Import result = opaque(file, "is a truncated llama.cpp cache");
    result.info.cut_short = true;
    result.warning += "; it cannot be resumed";
    return result;
  }
  if (!reading.problem.empty())
    return opaque(file, "looks like a llama.cpp cache, but " + reading.problem);
  const bool is_hdf5 = looks_like_hdf5(file);
  if (!is_hdf5 && !looks_like_safetensors(file))
    return opaque(file, "is in no format that kvtrie knows");
  try {
    return is_hdf5 ? import_tensors(file, read_hdf5(file), "hdf5")
                   : import_tensors(file, read_safetensors(file), "safetensors");
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    return opaque(
        file, fmt::format("looks like {}, but {}", is_hdf5 ? "HDF5" : "safetensors", error.what()));
  }
}

}  // namespace kvtrie
