#pragma once

// linked/ is the code that calls llama.cpp and ggml. It is built as a module that load_engine
// (engine.h) loads on first use, so the rest of kvtrie runs without them. llama_engine.cpp
// implements Engine, and is the only file that includes llama.h.
//
// The other files serve Engine::probe, which training for the lossy codec needs: the gradient of
// the model's output with respect to its cache. llama.cpp has no backward pass that reaches the
// cache, so this is reverse-mode differentiation of its graph:
//
//   tape.h      records the graph's nodes while it runs, and copies what the derivatives need;
//   backward.h  walks that **tape** in reverse, with a derivative for each operation that it knows.
//
// Gradients only guide training. They may be approximate, and nothing that decodes depends on their
// being repeated.

#include <unordered_map>

#include "codec/train/sensitivity.h"

struct ggml_tensor;

namespace kvtrie {

using Floats = std::vector<float>;

// A tape records one run of a ggml graph, over which gradients are carried back. Values and
// gradients go in and out densely, in the order of a tensor's own dimensions, whatever it is a view
// of.
class Tape {
 public:
  // ggml's evaluation callback calls these before a node is computed, and after.
  void before(const ggml_tensor& node);
  void after(const ggml_tensor& node);

  const std::vector<const ggml_tensor*>& nodes() const { return nodes_; }
  // Returns the values of a weight, of the cache, or of a tensor that a derivative needs.
  Floats values(const ggml_tensor& tensor) const;

  bool has_gradient(const ggml_tensor& tensor) const;
  void add_gradient(const ggml_tensor& tensor, const Floats& gradient);
  // Returns the tensor's gradient, and leaves zeros in its place.
  Floats take_gradient(const ggml_tensor& tensor);

 private:
  void keep(const ggml_tensor* tensor);

  std::vector<const ggml_tensor*> nodes_;
  std::unordered_map<const ggml_tensor*, Floats> kept_;
  std::unordered_map<const ggml_tensor*, Floats> gradients_;  // of tensors that are no views
};

// These return `count` rows of a contiguous tensor from `first` on, as they are stored and as
// floats.
Bytes stored_rows(const ggml_tensor& tensor, size_t first, size_t count);
Floats rows_of(const ggml_tensor& tensor, size_t first, size_t count);

// Returns whether the tensor is computed in the graph, and so may depend on the cache.
bool is_computed(const ggml_tensor& tensor);
bool is_weight(const ggml_tensor& tensor);

}  // namespace kvtrie
