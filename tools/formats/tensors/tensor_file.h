#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "codec/element_type.h"
#include "format/os/file.h"

namespace kvtrie {

// A tensor's values are row-major and little-endian.
struct Tensor {
  std::string dtype;  // as safetensors names it
  std::vector<uint64_t> shape;
  uint64_t offset = 0;  // in the file
  uint64_t size_bytes = 0;

  // Returns the tensor's type, or kBytes if the codecs do not know it.
  ElementType element_type() const;
  // Returns the tensor's values, or nothing unless they are integers and number at most `most`.
  std::optional<std::vector<int64_t>> integers(const Source& file, uint64_t most) const;
};

// This lists what a safetensors or an HDF5 file holds. The parts of a name are joined by dots.
struct TensorFile {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;

  const Tensor* find(const std::string& name) const;
  // Throws kCorrupt if a tensor's size is not that of its shape, or if it overlaps another or does
  // not lie between these offsets.
  void check(uint64_t begin, uint64_t end) const;
};

// Returns the size of one value of this type, or 0 if the type is not known.
uint32_t dtype_bytes(std::string_view dtype);
const char* dtype_of(ElementType type);

}  // namespace kvtrie
