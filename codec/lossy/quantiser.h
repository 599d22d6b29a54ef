#pragma once

#include "codec/lossy/depth_choice.h"
#include "codec/lossy/reference_choice.h"

namespace kvtrie {

// A quick block's states take 200 bytes more, which is under 1% of a block with this many.
constexpr size_t kLeastQuickValues = 200'000;

// A Fineness says how finely a block is to be coded. Its level is that of the step.
struct Fineness {
  int level = 0;
  uint32_t last_age = 0;  // of a refinement: how many rows of its session follow it
  // The block is a quick one if its rows are analysed to at least this many coefficients.
  size_t least_quick_values = SIZE_MAX;
};

// Makes all of the lossy encoder's choices: steps, references, codes and where each row ends.
class Quantiser {
 public:
  explicit Quantiser(const Kernels& kernels)
      : kernels_(kernels), references_(kernels), coded_(kernels) {}

  // Quantises the rows that `analysis` has loaded. It deepens them as needed, and overwrites them.
  void quantise(const Basis& basis, Analysis& analysis, Synthesis& synthesis, Fineness fineness,
                QuantisedRows& result);

 private:
  void analyse_start(Analysis& analysis, Synthesis& synthesis);
  void choose_levels(const Analysis& analysis, Fineness fineness);
  void find_variances(const Analysis& analysis);
  int overflow(int level) const;
  void code_row(std::span<const float> values, QuantisedRow& row, QuantisedRows& result);

  const Kernels& kernels_;
  const Basis* basis_ = nullptr;
  DepthChoice depths_;
  ReferenceChoice references_;
  Coefficients coded_;
  std::vector<int8_t> levels_;  // of the analysis's rows
  std::vector<float> variances_;
  std::vector<float> savings_;  // by unit of tiles
  AlignedVector<int16_t> codes_;
};

}  // namespace kvtrie
