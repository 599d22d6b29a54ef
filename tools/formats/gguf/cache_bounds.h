#pragma once

#include <cstdint>
#include <set>

namespace kvtrie {

struct GgufModel;

// These are the shapes that a model's cache can have, in any engine. Engines lay one model's cache
// out in different ways, and a model's settings may leave a size unsaid. So the bounds are wide
// wherever there is doubt: what lies outside them cannot be this model's.
struct CacheBounds {
  // A looped model keeps more layers than it has weights for, and one that shares K and V fewer.
  uint64_t fewest_layers = 0;
  uint64_t most_layers = UINT64_MAX;
  // A sparse-attention model keeps its indexer's keys in a section that repeats some layers.
  bool has_indexer = false;
  // A row of K has one of these numbers of heads, each of one of these sizes. An empty set allows
  // any number or size.
  std::set<uint64_t> head_counts;
  std::set<uint64_t> head_sizes;
  // A row of K may also have one of these widths.
  std::set<uint64_t> latent_widths;

  // Allows each way in which an engine keeps the K of multi-head latent attention (MLA).
  // `head_size` is that of an expanded head, with its `rope_size` channels that have RoPE.
  void allow_latent(uint64_t rank, uint64_t rope_size, uint64_t heads, uint64_t head_size);

  bool allows_layers(uint64_t layers) const {
    return layers >= fewest_layers && layers <= most_layers;
  }
  bool allows_key_width(uint64_t width) const;
};

// Returns the bounds that the settings of a GGUF file or a model's folder give.
CacheBounds cache_bounds(const GgufModel& model);

}  // namespace kvtrie
