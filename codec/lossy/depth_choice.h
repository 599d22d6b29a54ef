#pragma once

#include "codec/lossy/analysis.h"

namespace kvtrie {

// Decides how deep to analyse each row. The matrices are orthogonal, so what a row's components so
// far have left of its energy tells how strong its later coefficients are, beside their usual
// spreads.
class DepthChoice {
 public:
  void set_basis(const Basis& basis);

  // Deepens the first rows, which have steps of these levels, until their later coefficients are
  // too weak to be worth coding.
  void deepen(Analysis& analysis, std::span<const int8_t> levels) const;

  // Adds to `squares` what the rows of a block are likely to have there, past their depths.
  void add_unseen(const Analysis& analysis, std::span<const float> mean,
                  std::span<float> squares) const;
  std::span<const float> usual_variances() const { return variances_; }

 private:
  float hidden(const Analysis& analysis, size_t row) const;
  std::vector<float> mean_leftovers(const Analysis& analysis) const;

  const Basis* basis_ = nullptr;
  std::vector<float> variances_;
  // These have an entry for each depth: the usual energy of all tiles from there on, the same with
  // all of the residual, and the mean variance of the strongest tile from there on.
  std::vector<float> tails_;
  std::vector<float> leftovers_;
  std::vector<float> strongest_;
};

}  // namespace kvtrie
