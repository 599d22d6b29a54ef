#pragma once

#include <functional>

#include "codec/lossy/basis.h"
#include "codec/train/linear_algebra.h"

namespace kvtrie {

// Passes over natural rows, some at a time, from which the planes' means have been taken. They may
// be overwritten.
using RowPass = std::function<void(const std::function<void(std::span<float>)>&)>;

// With fewer rows for each, joined components would fit these rows and no others.
constexpr size_t kRowsForEachJoined = 8;

struct ComponentPlan {
  std::vector<uint32_t> group_tiles;
  uint32_t most_joined = 0;  // tiles
};

// Finds the principal components of weighted rows: within each group, and then among the strongest
// of all the groups.
class Components {
 public:
  // The planes must have their shapes. This sets their means to those of the rows.
  Components(std::vector<BasisPlane>& planes, const ComponentPlan& plan, const RowPass& pass,
             const LinearAlgebra& algebra);

  // Returns the step at which an ideal coder would spend `bits` on each value.
  double step_for(double bits) const;
  // Returns each head's share of the error at that step.
  std::vector<double> error_shares(double step) const;
  // Fills in the matrices, the chains, and the spreads in units of that step.
  void fill(Basis& basis, double step) const;

 private:
  struct Group {
    size_t first = 0;
    size_t width = 0;
    std::vector<float> vectors;  // at first the sums of products
    std::vector<float> variances;
    size_t joined = 0;  // components
  };

  void weigh(std::span<float> rows);
  void add_products(const float* rows, size_t count, size_t stride, Group& group) const;
  void diagonalise(Group& group, std::span<const double> means) const;
  void fit_groups(const RowPass& pass);
  void fit_joint(const RowPass& pass, size_t most_tiles);
  // Returns the variances of each chain's coefficients.
  std::vector<std::span<const float>> chain_variances() const;

  std::vector<BasisPlane>& planes_;
  const LinearAlgebra& algebra_;
  std::vector<AlignedVector<float>> inverses_;
  size_t width_ = 0;
  size_t rows_ = 0;
  std::vector<Group> groups_;
  Group joint_;
  std::vector<float> scratch_;
};

}  // namespace kvtrie
