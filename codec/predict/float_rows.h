#pragma once

#include "codec/predict/plane_values.h"

namespace kvtrie {

// Returns whether floats can be rounded to the plane's type. Rounding to a coarse type would do
// more harm than any lossy setting allows.
inline bool takes_floats(PlaneShape plane) { return plane.predictable() && !is_coarse(plane.type); }

// This class converts between a row of such a plane and its values (spec, "Synthesis").
class FloatRows {
 public:
  explicit FloatRows(const Kernels& kernels) : kernels_(kernels) {}

  // A value that is huge or not finite becomes 0.
  void widen(PlaneShape plane, const uint8_t* row, float* values);
  // The values must be finite.
  void narrow(PlaneShape plane, const float* values, uint8_t* row) const;

 private:
  const Kernels& kernels_;
  PlaneValues values_;
};

}  // namespace kvtrie
