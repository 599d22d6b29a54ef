#pragma once

#include "format/compact/footprint.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// What one session's rows take in the archive, in bits a value.
struct LayerCosts {
  SessionInfo info;
  double bits = 0;
  // These are the bits of K and V, by layer. There are none if blocks cannot be split, as lossy
  // ones mix all layers.
  std::map<uint32_t, std::array<double, 2>> layers;
};

// Measures the longest session of each model, codec and format, up to `most` of them. A block has
// several planes, so its bytes are split among them as those of a sample are when each is coded
// alone.
std::vector<LayerCosts> measure_layer_costs(Archive& archive, Runtime& runtime,
                                            const Footprint& footprint, size_t most);

}  // namespace kvtrie
