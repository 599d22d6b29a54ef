#pragma once

#include <set>

#include "format/records/cache_layout.h"
#include "tools/formats/tensors/tensor_file.h"

namespace kvtrie {

// Consecutive cells of a tensor that hold consecutive positions, from the cell `turn` on and round.
struct CellRing {
  uint32_t first_position = 0;
  uint32_t first_cell = 0;
  uint32_t count = 0;
  uint32_t turn = 0;  // counted from the first cell
  bool sliding = false;

  auto operator<=>(const CellRing&) const = default;
};

struct TensorLayer {
  uint32_t index = 0;
  // Each is (batch x) heads x cells x channels. Packed codes are followed by their scales and
  // biases.
  std::vector<const Tensor*> keys;
  std::vector<const Tensor*> values;
  std::vector<CellRing> rings;
  uint32_t code_bits = 0;  // if it is packed

  // 0 unless its tensors have such a shape.
  uint32_t cells() const;
};

// Which tensors of a file are what (spec/interchange.md). It points into the TensorFile.
struct TensorCache {
  std::vector<TensorLayer> layers;
  std::set<const Tensor*> states;  // they sum up the whole sequence
  const Tensor* tokens = nullptr;

  bool is_batch() const;
  // Returns the tensors of all layers, and then the states.
  std::vector<const Tensor*> tensors() const;
};

// Empty unless the file is a prompt cache of mlx-lm's.
std::optional<TensorCache> read_mlx_cache(const TensorFile& content, const Source& file);
// Finds K and V by their names.
TensorCache read_plain_cache(const TensorFile& content, const Source& file);

// With no token list.
CacheLayout layout_of(const TensorCache& cache, const TensorFile& content, uint64_t size_bytes);

}  // namespace kvtrie
