#pragma once

// tensors/ reads and writes caches that are saved as named tensors, in safetensors or HDF5, as
// transformers, mlx-lm and kvtrie's own export do. spec/interchange.md has the names and shapes. An
// import takes three steps:
//
//   1. safetensors.h or hdf5_file.h lists the file's tensors as a TensorFile (tensor_file.h);
//   2. read_mlx_cache or read_plain_cache finds K, V and any states among them, as a TensorCache;
//   3. layout_of describes that as a CacheLayout, whose planes lie head by head.
//
// A **cell** is an index along a tensor's axis of tokens. In a rotating cache the cells are a
// **ring**, which is not in the order of the positions.
//
// No step changes the file, so a tensor that is not recognised is still stored exactly. The HDF5
// library runs only in a helper process, and hdf5_session.h reads rows that HDF5 has compressed.

#include <set>

#include "format/records/cache_layout.h"
#include "tools/formats/tensors/tensor_file.h"

namespace kvtrie {

// A ring is consecutive cells of a tensor that hold consecutive positions. They begin at the cell
// `turn`, and wrap round.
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

  // Returns the number of cells, or 0 unless the tensors have such a shape.
  uint32_t cells() const;
};

// This says which tensors of a file are what (spec/interchange.md). It points into the TensorFile.
struct TensorCache {
  std::vector<TensorLayer> layers;
  std::set<const Tensor*> states;  // they sum up the whole sequence
  const Tensor* tokens = nullptr;

  bool is_batch() const;
  // Returns the tensors of all layers, and then the states.
  std::vector<const Tensor*> tensors() const;
};

// Finds K and V in a prompt cache of mlx-lm's, or returns nothing if the file is not one.
std::optional<TensorCache> read_mlx_cache(const TensorFile& content, const Source& file);
// Finds K and V by their names.
TensorCache read_plain_cache(const TensorFile& content, const Source& file);

// Returns the file's layout, without a token list.
CacheLayout layout_of(const TensorCache& cache, const TensorFile& content, uint64_t size_bytes);

}  // namespace kvtrie
