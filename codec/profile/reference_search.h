#pragma once

#include "codec/profile/surprise_model.h"

namespace kvtrie {

// Chooses a profiled block's references and their weights, from a coarse copy of its surprises in
// which every place has the same spread.
class ReferenceSearch {
 public:
  // Begins a block of `slots` rows, whose planes have these `widths`.
  void reset(size_t slots, std::span<const size_t> widths, const Kernels& kernels);
  // Adds a strip's surprises. `first_place` counts through all the planes.
  void add_strip(size_t first_place, size_t width, const float* surprises);

  References choose() const;
  void fit_weights(const References& references, size_t plane, SurpriseModel& model) const;

 private:
  float product(size_t a, size_t b, size_t plane) const;
  float product(size_t a, size_t b) const;
  std::vector<Sketch> sketches() const;

  const Kernels* kernels_ = nullptr;
  size_t slots_ = 0;
  std::vector<size_t> starts_;   // of each plane, and then the end
  AlignedVector<int16_t> rows_;  // by slot and place
};

}  // namespace kvtrie
