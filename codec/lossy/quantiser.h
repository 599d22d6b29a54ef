#pragma once

#include "codec/lossy/reference_choice.h"
#include "codec/lossy/spread_model.h"

namespace kvtrie {

// A Fineness says how finely a block is to be coded. Its level is that of the step.
struct Fineness {
  int level = 0;
  uint32_t last_age = 0;  // of a refinement: how many rows of its session follow it
};

// Makes all of the lossy encoder's choices: steps, references, codes and where each row ends.
class Quantiser {
 public:
  explicit Quantiser(const Kernels& kernels) : kernels_(kernels), references_(kernels) {}

  // Quantises `rows`, which are whole rows of coefficients, into `result`. It overwrites them.
  void quantise(const Basis& basis, std::span<float> rows, Fineness fineness,
                QuantisedRows& result);

 private:
  void choose_levels(std::span<const float> rows, Fineness fineness, QuantisedRows& result) const;
  void take_mean(std::span<float> rows, QuantisedRows& result);
  int overflow(int level) const;
  void code_row(const float* values, QuantisedRow& row, QuantisedRows& result);

  const Kernels& kernels_;
  const Basis* basis_ = nullptr;
  SpreadModel model_;
  ReferenceChoice references_;
  Coefficients coded_;
  std::vector<float> variances_;
  std::vector<float> prediction_;
  std::vector<float> savings_;  // of squared error, in steps, by coding each coefficient
  std::vector<int16_t> codes_;
};

}  // namespace kvtrie
