#pragma once

#include <optional>
#include <vector>

#include "codec/bytes.h"
#include "codec/element_type.h"

namespace kvtrie {

// This is one of the ways in which a GGUF file stores weights (spec/model.md).
struct WeightType {
  uint32_t id;  // ggml's
  uint32_t block_values;
  uint32_t block_bytes;
  void (*widen)(const uint8_t* block, float* values);
};

// Returns the type that has this id, or null if the portable pass does not read it.
const WeightType* find_weight_type(uint32_t id);

// These convert between ggml's ids and the types that llama.cpp keeps a cache in.
std::optional<ElementType> element_type_of_ggml(int32_t ggml_type);
int32_t ggml_type_of(ElementType type);

// Returns the values in these bytes, whose type must be numeric.
std::vector<float> widen(ElementType type, ByteView bytes);

}  // namespace kvtrie
