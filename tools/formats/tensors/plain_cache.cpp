#include <algorithm>
#include <charconv>

#include "codec/error.h"
#include "format/records/limits.h"
#include "tools/formats/tensors/tensor_cache.h"

namespace kvtrie {
namespace {

struct Role {
  uint32_t layer = 0;
  PlaneRole role = PlaneRole::kOther;
};

// The first number in a name is the layer. The last of K's or V's words says which it is, or else a
// second number, as in a tuple of pairs.
Role role_of(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  if (const size_t both = name.find("key_value"); both != std::string::npos) name.erase(both, 9);
  Role found;
  std::vector<uint32_t> numbers;
  for (size_t at = 0, end = 0; at < name.size(); at = std::max(end, at + 1)) {
    end = std::min(name.find_first_not_of("abcdefghijklmnopqrstuvwxyz", at), name.size());
    const std::string word = name.substr(at, end - at);
    if (word == "k" || word == "key" || word == "keys") found.role = PlaneRole::kKey;
    if (word == "v" || word == "value" || word == "values") found.role = PlaneRole::kValue;
    if (name[at] >= '0' && name[at] <= '9')
      end = static_cast<size_t>(
          std::from_chars(&name[at], name.data() + name.size(), numbers.emplace_back()).ptr -
          name.data());
  }
  if (!numbers.empty()) found.layer = numbers.front();
  if (found.role == PlaneRole::kOther && numbers.size() == 2 && numbers[1] <= 1)
    found.role = numbers[1] == 0 ? PlaneRole::kKey : PlaneRole::kValue;
  return found;
}

// A layer that has positions may slide. Returns no rings if they do not rise in one run or two.
std::vector<CellRing> rings_of(const Tensor* positions, uint32_t cells, const Source& file) {
  if (positions == nullptr) return {{.count = cells}};
  const std::vector<int64_t> list =
      positions->integers(file, cells).value_or(std::vector<int64_t>());
  if (list.size() != cells) return {};
  std::vector<CellRing> rings;
  for (uint32_t cell = 0; cell < cells; ++cell) {
    if (list[cell] <= (cell == 0 ? -1 : list[cell - 1]) || list[cell] >= kMaxRows ||
        rings.size() > 2)
      return {};
    if (cell == 0 || list[cell] != list[cell - 1] + 1)
      rings.push_back({.first_position = static_cast<uint32_t>(list[cell]), .first_cell = cell});
    ++rings.back().count;
  }
  rings.back().sliding = true;
  return rings;
}

}  // namespace

TensorCache read_plain_cache(const TensorFile& content, const Source& file) {
  TensorCache cache;
  std::map<uint32_t, TensorLayer> layers;
  for (const auto& [name, tensor] : content.tensors) {
    const Role found = role_of(name);
    if (name.starts_with("states.")) {
      cache.states.insert(&tensor);
    } else if (name == "tokens" || (name == "input_ids" && cache.tokens == nullptr)) {
      cache.tokens = &tensor;
    } else if (found.role != PlaneRole::kOther && tensor.shape.size() >= 3) {
      TensorLayer& layer = layers[found.layer];
      (found.role == PlaneRole::kKey ? layer.keys : layer.values).push_back(&tensor);
    }
  }
  for (auto& [index, layer] : layers) {
    layer.index = index;
    if (layer.keys.size() == 1 && layer.values.size() <= 1 && layer.cells() != 0)
      layer.rings =
          rings_of(content.find(fmt::format("layers.{}.positions", index)), layer.cells(), file);
    if (!layer.rings.empty()) {
      cache.layers.push_back(std::move(layer));
      continue;
    }
    cache.states.insert(layer.keys.begin(), layer.keys.end());
    cache.states.insert(layer.values.begin(), layer.values.end());
  }
  return cache;
}

}  // namespace kvtrie
