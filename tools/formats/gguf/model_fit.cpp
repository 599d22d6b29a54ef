#include "tools/formats/gguf/model_fit.h"

#include <algorithm>

namespace kvtrie {
namespace {

bool is_key_width(const GgufModel& model, uint64_t width) {
  const uint64_t heads = model.number("attention.head_count");
  const uint64_t usual = model.number("attention.key_length",
                                      heads == 0 ? 0 : model.number("embedding_length") / heads);
  const uint64_t latent = model.number("attention.kv_lora_rank");
  if (latent != 0 && width == latent + model.number("rope.dimension_count")) return true;
  const auto counts = model.numbers.find("attention.head_count_kv");
  return std::ranges::any_of(
      counts != model.numbers.end() ? counts->second : std::vector{heads}, [&](uint64_t count) {
        return width == count * usual ||
               width == count * model.number("attention.key_length_swa", usual);
      });
}

}  // namespace

std::string misfit(const GgufModel& model, const LlamaState& state) {
  if (!state.architecture.empty() && state.architecture != model.architecture) {
    return fmt::format("it is of the architecture {}, and the model of {}", state.architecture,
                       model.architecture);
  }
  const uint64_t blocks = model.number("block_count");
  uint64_t without_cache =
      model.number("nextn_predict_layers") + model.number("attention.shared_kv_layers");
  if (const auto heads = model.numbers.find("attention.head_count_kv");
      heads != model.numbers.end()) {
    without_cache += static_cast<uint64_t>(std::ranges::count(heads->second, 0U));
  }
  const auto fits = [&](uint64_t layers) {
    return layers <= blocks && layers + without_cache >= blocks;
  };
  // A recurrent section counts all layers. Else window sections add up, while an indexer repeats
  // layers.
  uint64_t layers = 0;
  bool fitted = false;
  for (const LlamaSection& section : state.body) {
    if (section.groups.empty()) return {};  // an empty cache shows no shape
    layers = section.groups.front().layers + (section.recurrent ? 0 : layers);
    const bool may_repeat = model.number("attention.indexer.head_count") != 0;
    fitted = fits(layers) || (fitted && may_repeat);
  }
  if (!fitted) return fmt::format("it has {} layers, and the model {}", layers, blocks);
  if (const CellGroup* const group = state.first_attention()) {
    for (const TensorRecord& record : group->keys) {
      const uint64_t width = values_in(record.type, record.row_bytes);
      if (!is_key_width(model, width))
        return fmt::format("its K rows have {} values, which the model's have not", width);
    }
  }
  return {};
}

std::string misfit(const GgufModel& model, const CacheLayout& layout) {
  const uint64_t blocks = model.number("block_count");
  uint64_t layers = 0;
  bool has_usual_width = false;
  std::optional<uint32_t> width;
  for (const Section& section : layout.sections) {
    for (const Plane& plane : section.planes) {
      if (plane.heads == 0 || plane.role != PlaneRole::kKey) continue;
      layers = std::max(layers, uint64_t{plane.layer} + 1);
      if (plane.shape.type == ElementType::kBytes) continue;
      width = plane.shape.width();
      // A batch has more heads.
      for (uint32_t heads = 1; heads <= plane.heads && !has_usual_width; ++heads)
        has_usual_width =
            plane.heads % heads == 0 && is_key_width(model, uint64_t{*width} / plane.heads * heads);
    }
  }
  if (blocks != 0 && layers > blocks)
    return fmt::format("it has {} layers, and the model {}", layers, blocks);
  if (width && !has_usual_width)
    return fmt::format("its K rows have {} values, which the model's have not", *width);
  return {};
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
