#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "codec/element_type.h"
#include "format/os/file.h"

namespace kvtrie {

// Row-major and little-endian.
struct Tensor {
  std::string dtype;  // as safetensors names it
  std::vector<uint64_t> shape;
  uint64_t offset = 0;  // in the file
  uint64_t size_bytes = 0;

  // Bytes, for a type that the codecs have no model of.
  ElementType element_type() const;
  // Empty unless it holds integers, and no more than `most`.
  std::optional<std::vector<int64_t>> integers(const Source& file, uint64_t most) const;
};

// What a safetensors or an HDF5 file holds. The parts of a name are joined by dots.
struct TensorFile {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;

  const Tensor* find(const std::string& name) const;
  // Throws kCorrupt if a tensor's size is not that of its shape, or if it overlaps another or does
  // not lie between these offsets.
  void check(uint64_t begin, uint64_t end) const;
};

// 0 if it is not known.
uint32_t dtype_bytes(std::string_view dtype);
const char* dtype_of(ElementType type);

}  // namespace kvtrie
