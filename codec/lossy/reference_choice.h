#pragma once

#include "codec/lossy/analysis.h"
#include "codec/lossy/quantised_rows.h"

namespace kvtrie {

// Rows are compared by this many of their first coefficients, which are their **sketch**.
constexpr size_t kSketchWidth = 768;

// Finds the earlier rows of a block that a row is like. They are mostly those of the same token,
// or of its neighbours.
class ReferenceChoice {
 public:
  explicit ReferenceChoice(const Kernels& kernels) : kernels_(kernels) {}

  // The rows have their mean taken away. Fills in the gains, and the distances of all but the mean,
  // given the levels.
  void choose(const Analysis& rows, std::span<const float> variances, float step,
              QuantisedRows& result);
  // Sets the weights of the row that `coded` takes next. One that does not repay its bits gets 0.
  void weigh(const Coefficients& coded, std::span<const float> values,
             std::span<const uint8_t> gains, QuantisedRow& row) const;

 private:
  using Weights = std::array<float, kReferences>;

  Weights search(size_t row, QuantisedRow& result);
  void fit_gains(const Analysis& rows, std::span<const Weights> weights,
                 QuantisedRows& result) const;

  const Kernels& kernels_;
  // An error's cost in bits goes as its square, times the square of this.
  AlignedVector<float> scales_;
  AlignedVector<int16_t> sketches_;
  std::vector<float> products_;  // of each scaled sketch with itself and the earlier ones
};

}  // namespace kvtrie
