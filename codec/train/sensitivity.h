#pragma once

#include "codec/lossy/basis.h"
#include "codec/train/linear_algebra.h"
#include "codec/train/section_trainer.h"

namespace kvtrie {

// This tells how the log-likelihood of a continuation, drawn from the model's own distributions,
// changes with each value of one plane. Over such draws, its mean square is the curvature of the KL
// divergence.
struct PlaneGradient {
  Bytes last_row;  // as it is stored, which tells the plane
  uint32_t width = 0;
  uint32_t head = 0;
  std::vector<float> values;  // by position, for the context before the continuation
};

// A probe keeps the squared length of a gradient, by position and head.
struct Probe {
  uint32_t rows = 0;
  std::vector<float> energies;
};

// A row's age is the number of rows after it.
struct Ages {
  uint32_t first = 0;
  uint32_t end = 0;
};

// The harm that a recent row can do falls about in inverse proportion to this.
inline double age_weight(size_t age) { return static_cast<double>(age + 4); }
// Returns the mean of that over the ages.
inline double mean_age_weight(Ages ages) {
  return (age_weight(ages.first) + age_weight(ages.end - 1)) / 2;
}

// Measures how much each direction of each head matters to the model's output, in rows of some
// ages.
class Sensitivity {
 public:
  Sensitivity(std::span<const BasisPlane> planes, std::span<const TrainedPlane> roles, Ages ages);

  Ages ages() const { return ages_; }
  // Adds the natural gradient of the basis's plane `plane`, for all the rows of a context.
  void add(size_t plane, std::span<const float> gradient, const LinearAlgebra& algebra);
  // Without gradients, each head is given its mean energy, and the weight of each of its places.
  void set(size_t head, double energy, std::span<const float> place_weights);
  bool is_measured() const;

  // Sets the planes' shapes, so that the squared error of a weighted row is the harm that it does,
  // times the square of `unit`.
  void shape(std::span<BasisPlane> planes, double unit, const LinearAlgebra& algebra) const;
  // Returns how much a row of the probe matters, with 1 for the usual one. Each head counts by its
  // share.
  double relative_energy(const Probe& probe, size_t row, std::span<const double> shares) const;

 private:
  struct Head {
    size_t size = 0;
    bool is_key = false;
    std::vector<float> directions;
    double energy = 0;
    double weight = 0;

    double mean_energy() const { return weight == 0 ? 0 : energy / weight; }
  };

  Ages ages_;
  std::vector<Head> heads_;
  std::vector<size_t> first_heads_;  // of each plane, and then the end
};

}  // namespace kvtrie
