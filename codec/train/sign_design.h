#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "codec/train/linear_algebra.h"

namespace kvtrie {

// A sign design measures how much each of many **parts** of a cache moves the model, in far fewer
// runs than there are parts.
//
// Each part has a fixed noise, which every run adds or subtracts. For small noise, a run's
// **response** is then the sum of the parts' effects, each with its sign. Those effects are long
// vectors that are nearly orthogonal, so the product of two runs' responses is the sum of the
// effects' squared lengths, each with the product of its two signs. Every pair of runs gives one
// such equation, so the runs need only grow with the square root of the parts.
class SignDesign {
 public:
  SignDesign(size_t parts, uint32_t seed);

  size_t runs() const { return runs_; }
  // Returns whether that run adds each part's noise, and does not subtract it.
  std::vector<bool> signs(size_t run) const;
  // Returns the squared length of each part's effect. `responses` has a row for each run.
  std::vector<double> effects(std::vector<float> responses, const LinearAlgebra& algebra) const;

 private:
  size_t runs_;
  std::vector<std::vector<double>> signs_;  // by part and run; each part has as many of either sign
};

}  // namespace kvtrie
