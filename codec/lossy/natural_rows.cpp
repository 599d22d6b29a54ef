#include "codec/lossy/natural_rows.h"

#include <algorithm>

#include "codec/profile/strip_frame.h"

namespace kvtrie {

void NaturalRows::begin_block(const BlockShape& shape, std::span<const BasisPlane> planes,
                              RowOrigin origin, ByteView base) {
  shape_ = shape;
  planes_ = planes;
  origin_ = origin;
  base_ = base;
  angle_turns_.clear();
  offsets_.assign(1, 0);
  for (size_t p = 0; p < shape.planes.size(); ++p)
    offsets_.push_back(offsets_.back() + shape.plane_bytes(p));
}

size_t NaturalRows::begin_plane(const BasisPlane& plane, RowRange rows, float direction) {
  const Frame& frame = plane.frame;
  plane_ = &plane;
  const PlaneShape whole = shape_.planes[plane.index];
  const auto bytes_for = [&](size_t channels) {
    return channels * whole.row_bytes / plane.width();
  };
  stored_ = {.type = whole.type, .row_bytes = static_cast<uint32_t>(bytes_for(rows.channels))};
  has_rope_ = std::ranges::any_of(frame.turns, [](uint32_t turn) { return turn != 0; });
  in_order_ = std::ranges::is_sorted(frame.order);
  transformed_ = is_quantised(stored_.type) && origin_.rotated && frame.hadamard > 1;
  row_.resize(rows.channels);
  base_row_.resize(rows.channels);
  if (has_rope_ && (frame.turns != angle_turns_ || direction != angle_direction_)) {
    angle_turns_ = frame.turns;
    angle_direction_ = direction;
    cosines_.resize(shape_.rows * frame.period());
    sines_.resize(cosines_.size());
    for (size_t r = 0, at = 0; r < shape_.rows; ++r) {
      for (const uint32_t turn : frame.turns) {
        const Angle angle = angle_of((origin_.position + static_cast<uint32_t>(r)) * turn);
        cosines_[at] = cosines_[at + 1] = angle.cosine;
        sines_[at] = -angle.sine * direction;
        sines_[at + 1] = angle.sine * direction;
        at += 2;
      }
    }
  }
  return offsets_[plane.index] + rows.first * whole.row_bytes + bytes_for(rows.first_channel);
}

void NaturalRows::rotate_pairs(float* values, size_t row) {
  const size_t period = plane_->frame.period();
  for (size_t first = 0; first < row_.size(); first += period)
    kernels_.strip.rotate_pairs(&cosines_[row * period], &sines_[row * period], 1, period,
                                values + first);
}

void NaturalRows::read(ByteView content, size_t index, RowRange rows) {
  const BasisPlane& plane = planes_[index];
  const std::vector<uint16_t>& order = plane.frame.order;
  size_t offset = begin_plane(plane, rows, -1);
  for (size_t r = 0; r < rows.count; ++r, offset += shape_.planes[plane.index].row_bytes) {
    float* const natural = rows.values + r * rows.stride;
    float* const stored = in_order_ ? natural : row_.data();
    floats_.widen(stored_, &content[offset], stored);
    if (!base_.empty()) {
      floats_.widen(stored_, &base_[offset], base_row_.data());
      kernels_.coefficients.subtract(stored, base_row_.data(), rows.channels);
    }
    if (transformed_) kernels_.strip.hadamard(stored, rows.channels, plane.frame.hadamard);
    for (size_t first = 0; !in_order_ && first < rows.channels; first += order.size()) {
      for (size_t i = 0; i < order.size(); ++i) natural[first + i] = stored[first + order[i]];
    }
    if (has_rope_) rotate_pairs(natural, rows.first + r);
    kernels_.coefficients.subtract(natural, &plane.means[rows.first_channel], rows.channels);
  }
}

void NaturalRows::write(size_t index, RowRange rows, const float* means, ByteSpan content) {
  const BasisPlane& plane = planes_[index];
  const std::vector<uint16_t>& order = plane.frame.order;
  size_t offset = begin_plane(plane, rows, 1);
  for (size_t r = 0; r < rows.count; ++r, offset += shape_.planes[plane.index].row_bytes) {
    float* const natural = rows.values + r * rows.stride;
    float* const stored = in_order_ ? natural : row_.data();
    kernels_.transform.add(natural, means, rows.channels);
    if (has_rope_) rotate_pairs(natural, rows.first + r);
    for (size_t first = 0; !in_order_ && first < rows.channels; first += order.size()) {
      for (size_t i = 0; i < order.size(); ++i) stored[first + order[i]] = natural[first + i];
    }
    if (transformed_) kernels_.strip.hadamard(stored, rows.channels, plane.frame.hadamard);
    if (!base_.empty()) {
      floats_.widen(stored_, &base_[offset], base_row_.data());
      kernels_.transform.add(stored, base_row_.data(), rows.channels);
    }
    floats_.narrow(stored_, stored, &content[offset]);
  }
}

}  // namespace kvtrie
