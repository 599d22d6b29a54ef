#pragma once

#include <functional>

#include "codec/train/basis_plan.h"
#include "codec/train/linear_algebra.h"

namespace kvtrie {

// Passes over natural rows, some at a time, from which the planes' means have been taken. They may
// be overwritten.
using RowPass = std::function<void(const std::function<void(std::span<float>)>&)>;

// Finds the principal components of weighted rows in stages: within each group, and then among the
// strongest of the stage before. It keeps no rows, and takes a pass over them for each stage, or
// several if its covariances would take too much memory.
class Components {
 public:
  // The planes must have their shapes. This sets their means to those of the rows.
  Components(std::vector<BasisPlane>& planes, const BasisPlan& plan, const RowPass& pass,
             const LinearAlgebra& algebra);

  // Returns the step at which an ideal coder would spend `bits` on each value.
  double step_for(double bits) const;
  // Returns each head's share of the error at that step.
  std::vector<double> error_shares(double step) const;
  // Fills in the matrices, the chains, and the spreads in units of that step.
  void fill(Basis& basis, double step) const;

 private:
  // This becomes one matrix. It takes consecutive values of its stage's rows.
  struct Node {
    size_t first = 0;
    size_t width = 0;
    std::vector<float> vectors;  // at first the sums of products
    std::vector<float> variances;
    size_t joined = 0;  // components
  };
  using Stage = std::vector<Node>;

  void weigh(std::span<float> rows);
  // Visits the weighted rows, in batches that are large enough for fast products.
  void pass_weighted(const RowPass& pass, const std::function<void(std::span<float>)>& visit);
  // Returns the rows as the last stage takes them. They are valid until the next call.
  std::span<const float> through_stages(std::span<const float> rows, size_t count);
  void diagonalise(Node& node, size_t count) const;
  // Fits the last stage, with at most `count` components for each node.
  void fit_stage(const RowPass& pass, size_t count);
  void take_moments(const RowPass& pass);
  void truncate_groups(size_t kept_tiles);
  // Returns false if there is nothing to join.
  bool add_stage(const JoinPlan& plan);
  // Returns the variances of each chain's coefficients.
  std::vector<std::span<const float>> chain_variances() const;

  std::vector<BasisPlane>& planes_;
  const LinearAlgebra& algebra_;
  BasisLayout layout_;
  std::vector<AlignedVector<float>> inverses_;
  size_t width_ = 0;
  size_t rows_ = 0;
  std::vector<Stage> stages_;
  std::vector<float> residual_;  // of a wide basis: the variance that is left at each place
  std::array<std::vector<float>, 2> scratch_;
};

}  // namespace kvtrie
