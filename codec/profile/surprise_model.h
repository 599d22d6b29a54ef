#pragma once

#include <array>

#include "codec/entropy/side_streams.h"
#include "codec/profile/strip_frame.h"

namespace kvtrie {

// A value's **surprise** is what its predictor missed. A token that came before is surprising in
// much the same way, so each slot after the first batch has two references in earlier batches.
using References = std::vector<std::array<uint16_t, 2>>;

// This is what a profiled block adds to the predictor, for one plane (spec, "Profiled blocks").
struct SurpriseModel {
  // These have an entry for each place.
  std::vector<int8_t> means;
  std::vector<int8_t> level_changes;
  // These have an entry for each slot.
  std::vector<int8_t> row_levels;
  std::array<std::vector<int8_t>, 2> weights;

  // Fills `levels` with the scale level of each place.
  void levels(const PlanePredictor& plane, const StripFrame& frame,
              std::vector<int32_t>& levels) const;
  void add_means(const PlanePredictor& plane, const StripFrame& frame, size_t strip,
                 float* predictions) const;
  // Returns the inputs of the kernel `mix`, given a whole strip's first predictions and surprises.
  StripMix mix_of(const References& references, const float* first, const float* surprises) const;

  void write(StreamWriter& out) const;
  void read(StreamReader& in, size_t slots, size_t width);
};

void write_references(const References& references, StreamWriter& out);
void read_references(StreamReader& in, size_t slots, References& references);

}  // namespace kvtrie
