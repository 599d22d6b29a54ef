#pragma once

#include <algorithm>

#include "format/records/limits.h"

namespace kvtrie {

// Returns how many of a model's layers a coding level runs: a ninth of them for each level.
inline uint32_t layers_at_level(size_t all_layers, int level) {
  return static_cast<uint32_t>((all_layers * level + kHighestLevel - 1) / kHighestLevel);
}

// Returns a coding level that runs `layers` of them.
inline int level_for_layers(size_t all_layers, uint32_t layers) {
  return std::max(static_cast<int>(layers * size_t{kHighestLevel} / all_layers), 1);
}

}  // namespace kvtrie
