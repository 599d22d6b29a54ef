#include "tools/formats/tensors/tensor_cache.h"

#include <algorithm>

#include "format/records/limits.h"

namespace kvtrie {
namespace {

// A smaller tensor is cheaper in the session's record than as a block.
constexpr uint64_t kLeastArrayBytes = 4096;

uint64_t from_end(const Tensor& tensor, size_t place) {
  return tensor.shape[tensor.shape.size() - place];
}

void add_planes(const TensorLayer& layer, const CellRing& ring, Section& section) {
  const uint64_t cells = layer.cells();
  for (const auto& [role, tensors] :
       {std::pair(PlaneRole::kKey, &layer.keys), {PlaneRole::kValue, &layer.values}}) {
    for (const Tensor* const tensor : *tensors) {
      const uint64_t head_bytes = from_end(*tensor, 1) * dtype_bytes(tensor->dtype);
      const uint64_t row_bytes = tensor->size_bytes / cells;
      section.planes.push_back(
          {.shape = {.type = tensor->element_type(), .row_bytes = static_cast<uint32_t>(row_bytes)},
           .role = tensor == tensors->front() ? role : PlaneRole::kOther,
           .offset = tensor->offset + ring.first_cell * head_bytes,
           .heads = static_cast<uint32_t>(row_bytes / head_bytes),
           .head_stride = cells * head_bytes,
           .layer = layer.index});
    }
  }
}

Section section_for(const CellRing& ring) {
  Section section{
      .rows = ring.count, .first_position = ring.first_position, .sliding = ring.sliding};
  section.order = {{.first_row = 0, .first_cell = ring.turn, .count = ring.count - ring.turn}};
  if (ring.turn != 0)
    section.order.push_back(
        {.first_row = ring.count - ring.turn, .first_cell = 0, .count = ring.turn});
  return section;
}

}  // namespace

uint32_t TensorLayer::cells() const {
  uint64_t cells = 0;
  for (const auto* const tensors : {&keys, &values}) {
    for (const Tensor* const tensor : *tensors) {
      if (tensor == nullptr || tensor->shape.size() < 3 || tensor->shape.size() > 4 ||
          tensor->size_bytes == 0 || dtype_bytes(tensor->dtype) == 0 ||
          (cells != 0 && from_end(*tensor, 2) != cells))
        return 0;
      cells = from_end(*tensor, 2);
      if (cells > kMaxRows || tensor->size_bytes / cells > kMaxRowBytes) return 0;
    }
  }
  return static_cast<uint32_t>(cells);
}

bool TensorCache::is_batch() const {
  return std::ranges::any_of(layers, [](const TensorLayer& layer) {
    return layer.keys.front()->shape.size() == 4 && layer.keys.front()->shape[0] > 1;
  });
}

std::vector<const Tensor*> TensorCache::tensors() const {
  std::vector<const Tensor*> all;
  for (const TensorLayer& layer : layers) {
    all.insert(all.end(), layer.keys.begin(), layer.keys.end());
    all.insert(all.end(), layer.values.begin(), layer.values.end());
  }
  // The set is in the order of addresses, which would differ from run to run.
  const auto first_state = all.insert(all.end(), states.begin(), states.end());
  std::ranges::sort(first_state, all.end(), {}, &Tensor::offset);
  return all;
}

CacheLayout layout_of(const TensorCache& cache, const TensorFile& content, uint64_t size_bytes) {
  // Layers share a section if they hold the same positions alike. Those that never slide come
  // first.
  std::map<std::tuple<bool, bool, CellRing>, Section> sections;
  std::set<const Tensor*> taken{cache.tokens};
  for (const TensorLayer& layer : cache.layers) {
    for (const CellRing& ring : layer.rings) {
      if (ring.count == 0) continue;
      add_planes(layer, ring,
                 sections.try_emplace({ring.sliding, layer.code_bits != 0, ring}, section_for(ring))
                     .first->second);
    }
    taken.insert(layer.keys.begin(), layer.keys.end());
    taken.insert(layer.values.begin(), layer.values.end());
  }
  CacheLayout layout{.size_bytes = size_bytes};
  for (auto& [key, section] : sections) layout.sections.push_back(std::move(section));
  for (const auto& [name, tensor] : content.tensors) {
    const bool is_array = cache.states.contains(&tensor) ? tensor.size_bytes != 0
                                                         : tensor.size_bytes > kLeastArrayBytes;
    if (is_array && !taken.contains(&tensor))
      layout.arrays.push_back({.offset = tensor.offset,
                               .size_bytes = tensor.size_bytes,
                               .type = tensor.element_type()});
  }
  return layout;
}

}  // namespace kvtrie
