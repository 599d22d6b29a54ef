#pragma once

#include <cstddef>
#include <vector>

namespace kvtrie {

// Loops of the multiplying instructions alone, with no memory behind them. Each returns how many
// multiply-adds it did.
struct PeakLoops {
  size_t (*words)();
  size_t (*floats)();  // a multiplication and an addition, as nothing may be fused
};

// In the order of all_kernels(), but for the scalar one.
std::vector<PeakLoops> all_peak_loops();

}  // namespace kvtrie
