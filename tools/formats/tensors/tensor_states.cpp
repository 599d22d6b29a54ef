#include "tools/formats/tensors/tensor_states.h"

#include <algorithm>

#include "tools/formats/parsing/skeleton_file.h"
#include "tools/formats/tensors/safetensors.h"
#include "tools/formats/tensors/tensor_cache.h"

namespace kvtrie {
namespace {

TensorCache cache_in(const TensorFile& content, const Source& file) {
  std::optional<TensorCache> mlx = read_mlx_cache(content, file);
  return mlx ? std::move(*mlx) : read_plain_cache(content, file);
}

}  // namespace

std::optional<MatrixShape> state_shape_in(const Source& file, const Import& import) {
  if (import.info.format != "safetensors" ||
      std::ranges::count(import.layout.arrays, ElementType::kF32, &Array::type) == 0)
    return std::nullopt;
  const TensorFile content = read_safetensors(file);
  const TensorCache cache = cache_in(content, file);
  const auto side = [](uint64_t size) {
    return static_cast<uint32_t>(size <= kMaxMatrixSide ? size : 0);
  };
  std::optional<MatrixShape> best;
  uint64_t best_bytes = 0;
  for (const auto& [name, tensor] : content.tensors) {
    if (!cache.states.contains(&tensor) || tensor.dtype != "F32" || tensor.shape.size() != 4)
      continue;
    const MatrixShape shape{.rows = side(tensor.shape[2]), .columns = side(tensor.shape[3])};
    if (!shape.is_valid() || tensor.size_bytes <= best_bytes) continue;
    best = shape;
    best_bytes = tensor.size_bytes;
  }
  return best;
}

StoredStates read_stored_states(SessionReader& reader, const Session& session) {
  StoredStates states;
  if (session.info.format != "safetensors" || session.info.is_tokens_only()) return states;
  const SkeletonFile file(reader, session);
  const TensorFile content = read_safetensors(file);
  const TensorCache cache = cache_in(content, file);
  file.rethrow_damage();
  states.content.metadata = content.metadata;
  const std::vector<Array>& arrays = session.layout.arrays;
  for (const auto& [name, tensor] : content.tensors) {
    if (!cache.states.contains(&tensor)) continue;
    const auto array = std::ranges::find(arrays, tensor.offset, &Array::offset);
    const bool is_stored = array != arrays.end() && array->size_bytes == tensor.size_bytes;
    if (!is_stored && tensor.size_bytes != 0) continue;
    states.content.tensors[name] = tensor;
    Bytes& values = states.values[name];
    values.resize(tensor.size_bytes);
    MemorySink sink(values);
    if (is_stored) reader.read_array(session, static_cast<size_t>(array - arrays.begin()), 0, sink);
  }
  return states;
}

}  // namespace kvtrie
