#pragma once

#include <unordered_map>

#include "codec/train/sensitivity.h"

struct ggml_tensor;

namespace kvtrie {

using Floats = std::vector<float>;

// A record of one run of a ggml graph, over which gradients are carried back. llama.cpp has no
// backward pass that reaches the cache. Values and gradients go in and out densely, in the order of
// a tensor's own dimensions, whatever it is a view of.
class Tape {
 public:
  // As ggml's evaluation callback: before a node is computed, and after.
  void before(const ggml_tensor& node);
  void after(const ggml_tensor& node);

  const std::vector<const ggml_tensor*>& nodes() const { return nodes_; }
  // Of the weights, the cache, and what the derivatives need.
  Floats values(const ggml_tensor& tensor) const;

  bool has_gradient(const ggml_tensor& tensor) const;
  void add_gradient(const ggml_tensor& tensor, const Floats& gradient);
  // Leaves zeros in its place.
  Floats take_gradient(const ggml_tensor& tensor);

 private:
  void keep(const ggml_tensor* tensor);

  std::vector<const ggml_tensor*> nodes_;
  std::unordered_map<const ggml_tensor*, Floats> kept_;
  std::unordered_map<const ggml_tensor*, Floats> gradients_;  // of tensors that are no views
};

// So many rows of a contiguous tensor, as they are stored and as floats.
Bytes stored_rows(const ggml_tensor& tensor, size_t first, size_t count);
Floats rows_of(const ggml_tensor& tensor, size_t first, size_t count);

// Whether it is computed in the graph, and so may depend on the cache.
bool is_computed(const ggml_tensor& tensor);
bool is_weight(const ggml_tensor& tensor);

}  // namespace kvtrie
