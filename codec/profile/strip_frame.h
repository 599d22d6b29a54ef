#pragma once

#include <vector>

#include "codec/block_aids.h"
#include "codec/predict/plane_values.h"
#include "codec/profile/predictor.h"

namespace kvtrie {

// A patch is some consecutive slots of a strip. Arrays that go with it are by slot, then place.
struct Patch {
  size_t strip;
  size_t first_slot;
  size_t slots;
};

// Returns the row in each slot. A batch takes its rows from four distant parts of the block, so
// that a row's neighbour is decoded before it, and not beside it.
std::vector<uint16_t> slot_rows(size_t rows);

struct Angle {
  float cosine;
  float sine;
};

// Returns the cosine and sine of `phase`, which counts 2^-32 of a circle.
Angle angle_of(uint32_t phase);

// Converts between a plane as it is stored and as a predictor sees it: in strips of places, in the
// order of the slots, and **natural**, which is without RoPE and the Hadamard transform (spec,
// "Profiled blocks").
class StripFrame {
 public:
  void begin_segment(size_t rows, RowOrigin origin, const Kernels& kernels);
  // The arguments must outlive the calls below. A quantised plane has its scales by now.
  void set_plane(const Frame& frame, const PlaneValues& plane);

  size_t slots() const { return rows_.size(); }
  size_t strip_width() const { return strip_width_; }
  size_t strips() const { return channels_.size() / strip_width_; }
  size_t strip_values() const { return slots() * strip_width_; }
  StripShape shape() const { return {.slots = slots(), .width = strip_width_}; }
  bool is_transformed() const { return transformed_; }
  Patch whole(size_t strip) const { return {.strip = strip, .first_slot = 0, .slots = slots()}; }

  void gather(size_t strip, uint16_t* patterns) const;
  void scatter(size_t strip, const uint16_t* patterns, PlaneValues& plane) const;

  // Converts patterns to their stored values, with 0 for one that is huge or not finite.
  void widen(Patch patch, const uint16_t* patterns, float* values) const;
  void to_natural(Patch patch, float* values);
  void to_stored(Patch patch, float* values);

  // Restates stored predictions for the range coder. `levels` are the strip's, and `row_levels` the
  // plane's. The result is valid until the next call.
  RowForecast forecast(Patch patch, float* predictions, const int32_t* levels,
                       const int8_t* row_levels);

 private:
  void make_angles();
  void rotate_pairs(Patch patch, float* values, float direction) const;
  void transform(Patch patch, float* values);
  template <class Visit>
  void for_each_code(Patch patch, const Visit& visit) const;

  const Kernels* kernels_ = nullptr;
  RowOrigin origin_;
  std::vector<uint16_t> rows_;
  const Frame* frame_ = nullptr;
  const PlaneValues* plane_ = nullptr;
  size_t strip_width_ = kTile;
  bool transformed_ = false;
  bool has_rope_ = false;
  bool in_order_ = false;
  std::vector<uint32_t> channels_;  // by place
  // The angles were made for these turns and this width of strip.
  std::vector<uint32_t> angle_turns_;
  size_t angle_width_ = 0;
  AlignedVector<float> cosines_;        // by strip in the period, slot and place
  AlignedVector<float> sines_;          // negated in the first place of a pair
  std::vector<CodeScale> code_scales_;  // by slot and group
  std::vector<float> head_;
  AlignedVector<int32_t> levels_;
};

}  // namespace kvtrie
