#include "tools/formats/gguf/model_fit.h"

#include <algorithm>

namespace kvtrie {
namespace {

// A model's attention sections share out its layers, while a recurrent section counts them all.
// Nothing marks an indexer's section, so with an indexer any choice of the sections may add up.
bool has_allowed_layers(const CacheBounds& bounds, const LlamaBody& body, uint64_t& layers) {
  std::set<uint64_t> sums;
  layers = 0;
  for (const LlamaSection& section : body) {
    const uint64_t own = section.groups.front().layers;
    layers = own + (section.recurrent ? 0 : layers);
    for (const uint64_t sum : std::vector(sums.begin(), sums.end())) sums.insert(sum + own);
    sums.insert(own);
  }
  const auto is_allowed = [&](uint64_t count) { return bounds.allows_layers(count); };
  return is_allowed(layers) || (bounds.has_indexer && std::ranges::any_of(sums, is_allowed));
}

std::string other_layers(const GgufModel& model, const CacheBounds& bounds, uint64_t layers) {
  return fmt::format(
      "it has {} layers, and the model {}", layers,
      layers > bounds.most_layers ? bounds.most_layers : model.number("block_count"));
}

std::string other_width(uint64_t width) {
  return fmt::format("its K rows have {} values, which the model's have not", width);
}

}  // namespace

std::string misfit(const GgufModel& model, const LlamaState& state) {
  // A folder names its architecture as transformers does, which is often not as llama.cpp does.
  if (!model.is_folder && !state.architecture.empty() && state.architecture != model.architecture) {
    return fmt::format("it is of the architecture {}, and the model of {}", state.architecture,
                       model.architecture);
  }
  const auto is_empty = [](const LlamaSection& section) { return section.groups.empty(); };
  if (std::ranges::any_of(state.body, is_empty)) return {};  // An empty cache shows no shape.
  const CacheBounds bounds = cache_bounds(model);
  if (uint64_t layers = 0; !has_allowed_layers(bounds, state.body, layers))
    return other_layers(model, bounds, layers);
  const CellGroup* const group = state.first_attention();
  for (size_t layer = 0; group != nullptr && layer < group->keys.size(); ++layer) {
    const uint64_t width = values_in(group->keys[layer].type, group->keys[layer].row_bytes);
    // Granite Switch's last layer is its router's, which has one head.
    const bool is_router = model.architecture == "graniteswitch" && layer + 1 == group->keys.size();
    if (!is_router && !bounds.allows_key_width(width)) return other_width(width);
  }
  return {};
}

// A file of tensors may hold only some layers, and some of those may be of another kind, such as
// cross-attention. So one layer of an allowed width is enough.
std::string misfit(const GgufModel& model, const CacheLayout& layout) {
  const CacheBounds bounds = cache_bounds(model);
  uint64_t layers = 0;
  bool has_allowed_width = false;
  std::optional<uint32_t> width;
  for (const Section& section : layout.sections) {
    for (const Plane& plane : section.planes) {
      if (plane.heads == 0 || plane.role != PlaneRole::kKey) continue;
      layers = std::max(layers, uint64_t{plane.layer} + 1);
      if (plane.shape.type == ElementType::kBytes) continue;
      width = plane.shape.width();
      // A batch is stored as more heads.
      for (uint32_t heads = 1; heads <= plane.heads && !has_allowed_width; ++heads) {
        has_allowed_width = plane.heads % heads == 0 &&
                            bounds.allows_key_width(uint64_t{*width} / plane.heads * heads);
      }
    }
  }
  if (layers > bounds.most_layers) return other_layers(model, bounds, layers);
  return width && !has_allowed_width ? other_width(*width) : std::string();
}

std::string misfit(const GgufModel& model, std::span<const Token> tokens) {
  const Token largest = tokens.empty() ? 0 : std::ranges::max(tokens);
  if (model.vocabulary == 0 || largest <= 0 || static_cast<uint64_t>(largest) < model.vocabulary)
    return {};
  return fmt::format("it has the token {}, and the model only {} tokens", largest,
                     model.vocabulary);
}

void refuse_misfit(std::string_view why, std::string_view owner, std::string_view model) {
  if (why.empty()) return;
  fail(ErrorKind::kModelMismatch, "{} was not made by {}: {}; give the model that made it", owner,
       model, why);
}

}  // namespace kvtrie
