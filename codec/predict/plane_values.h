#pragma once

#include <vector>

#include "codec/block_shape.h"
#include "codec/entropy/side_streams.h"
#include "codec/kernels/targets.h"

namespace kvtrie {

// The predictor and the range coder know only 16-bit patterns. This class presents a plane of any
// predictable type to them in that form (spec, "Prediction" and the two sections after it):
//
//   type        patterns, which are range-coded   values, which predict   left for the streams
//   f16, bf16   the row                           the row                 nothing
//   f32         the high halves                   the high halves         the low halves
//   FP8         the bytes, with the sign moved    the numbers, as bf16    nothing
//   quantised   the codes                         dequantised, as bf16    the scales
class PlaneValues {
 public:
  void reset(PlaneShape shape, size_t rows, const Kernels& kernels);

  // The encoder calls this to take in a whole plane, which must outlive this object's use.
  void load_plane(const uint8_t* plane);

  // The decoder calls this to send its rows to `plane`. Before a row is decoded its leftover bytes
  // are in place and begin_row is called; end_row then completes it from its patterns.
  void open_output(uint8_t* plane);
  void begin_row(size_t row);
  uint8_t* output_patterns(size_t row);
  void end_row(size_t row);
  void copy_row(size_t from, size_t to);

  PlaneShape shape() const { return shape_; }
  size_t rows() const { return rows_; }
  size_t width() const { return width_; }
  Precision precision() const { return precision_of(shape_.type); }
  Half value_half() const { return shape_.type == ElementType::kF16 ? Half::kF16 : Half::kBf16; }
  const uint8_t* row_bytes(size_t row) const { return plane_ + row * shape_.row_bytes; }
  const uint8_t* patterns(size_t row) const { return patterns_ + 2 * row * width_; }
  const uint8_t* values(size_t row) const { return values_ + 2 * row * width_; }
  // Gives the row as floats, with 0 for a value that is huge or not finite.
  void widen_row(size_t row, float* values) const;
  // Returns null unless the plane is quantised.
  const GroupScale* groups(size_t row) const;

 private:
  void point_at(const uint8_t* plane);
  void dequantise(size_t row);
  void split_fp8(size_t first_row, size_t count);

  const Kernels* kernels_ = nullptr;
  PlaneShape shape_;
  size_t rows_ = 0;
  size_t width_ = 0;
  const uint8_t* plane_ = nullptr;
  uint8_t* output_ = nullptr;
  const uint8_t* patterns_ = nullptr;
  const uint8_t* values_ = nullptr;
  std::span<uint16_t> own_patterns_;
  std::span<uint16_t> own_values_;
  std::span<GroupScale> groups_;
  Scratch<uint16_t> half_scratch_;
  Scratch<GroupScale> group_scratch_;
};

// Returns which bytes of a predicted row go to the streams; `taken` is 0 if none do.
Spread leftover_spread(ElementType type);

// Returns how a plane that is not predicted goes to the streams.
Spread plain_spread(ElementType type);

}  // namespace kvtrie
