#include "codec/profile/strip_frame.h"

#include <algorithm>

namespace kvtrie {

// This uses Taylor series within an eighth of a circle, where they are good to 3e-7. A libm would
// give other last bits on other machines.
Angle angle_of(uint32_t phase) {
  const uint32_t quadrant = (phase + (1U << 29)) >> 30;
  const float x =
      static_cast<float>(static_cast<int32_t>(phase - (quadrant << 30))) * 0x1.921fb6p-30F;
  const float y = x * x;
  const float sine = x * (1 - y / 6 * (1 - y / 20 * (1 - y / 42)));
  const float cosine = 1 - y / 2 * (1 - y / 12 * (1 - y / 30 * (1 - y / 56)));
  const Angle angle = (quadrant & 1) != 0 ? Angle{.cosine = -sine, .sine = cosine}
                                          : Angle{.cosine = cosine, .sine = sine};
  return (quadrant & 2) != 0 ? Angle{.cosine = -angle.cosine, .sine = -angle.sine} : angle;
}

std::vector<uint16_t> slot_rows(size_t rows) {
  const size_t part = (rows + kBatchRows - 1) / kBatchRows;
  std::vector<uint16_t> order;
  for (size_t first = 0; first < part; ++first) {
    for (size_t row = first; row < rows; row += part) order.push_back(static_cast<uint16_t>(row));
  }
  return order;
}

void StripFrame::begin_segment(size_t rows, RowOrigin origin, const Kernels& kernels) {
  kernels_ = &kernels;
  origin_ = origin;
  rows_ = slot_rows(rows);
  angle_turns_.clear();
}

void StripFrame::set_plane(const Frame& frame, const PlaneValues& plane) {
  frame_ = &frame;
  plane_ = &plane;
  const bool quantised = is_quantised(plane.shape().type);
  transformed_ = quantised && origin_.rotated && frame.hadamard > 1;
  strip_width_ = transformed_ ? frame.period() : kTile;
  in_order_ = std::ranges::is_sorted(frame.order);
  channels_.clear();
  for (uint32_t first = 0; first < plane.width(); first += static_cast<uint32_t>(frame.period())) {
    for (const uint16_t channel : frame.order) channels_.push_back(first + channel);
  }
  has_rope_ = std::ranges::any_of(frame.turns, [](uint32_t turn) { return turn != 0; });
  if (has_rope_ && (frame.turns != angle_turns_ || strip_width_ != angle_width_)) make_angles();
  code_scales_.clear();
  if (!quantised) return;
  for (const uint16_t row : rows_) {
    for (const GroupScale group : std::span(plane.groups(row), plane.width() / kGroupValues))
      code_scales_.emplace_back(group);
  }
}

void StripFrame::make_angles() {
  angle_turns_ = frame_->turns;
  angle_width_ = strip_width_;
  cosines_.resize(slots() * frame_->period());
  sines_.resize(cosines_.size());
  size_t i = 0;
  for (size_t first = 0; first < frame_->period(); first += strip_width_) {
    for (const uint16_t row : rows_) {
      for (const uint32_t turn : std::span(angle_turns_).subspan(first / 2, strip_width_ / 2)) {
        const Angle angle = angle_of((origin_.position + row) * turn);
        cosines_[i] = cosines_[i + 1] = angle.cosine;
        sines_[i] = -angle.sine;
        sines_[i + 1] = angle.sine;
        i += 2;
      }
    }
  }
}

void StripFrame::gather(size_t strip, uint16_t* patterns) const {
  const std::span channels = std::span(channels_).subspan(strip * strip_width_, strip_width_);
  for (const uint16_t row : rows_) {
    const uint8_t* const from = plane_->patterns(row);
    if (in_order_) {
      for (size_t i = 0; i < channels.size(); i += kTile, patterns += kTile)
        std::memcpy(patterns, from + 2 * (channels[0] + i), 2 * kTile);
    } else {
      for (const size_t channel : channels) *patterns++ = load<uint16_t>(from + 2 * channel);
    }
  }
}

void StripFrame::scatter(size_t strip, const uint16_t* patterns, PlaneValues& plane) const {
  const std::span channels = std::span(channels_).subspan(strip * strip_width_, strip_width_);
  for (const uint16_t row : rows_) {
    uint8_t* const to = plane.output_patterns(row);
    if (in_order_) {
      for (size_t i = 0; i < channels.size(); i += kTile, patterns += kTile)
        std::memcpy(to + 2 * (channels[0] + i), patterns, 2 * kTile);
    } else {
      for (const size_t channel : channels) store(*patterns++, to + 2 * channel);
    }
  }
}

template <class Visit>
void StripFrame::for_each_code(Patch patch, const Visit& visit) const {
  const size_t groups = channels_.size() / kGroupValues;
  const uint32_t* const channels = &channels_[patch.strip * strip_width_];
  for (size_t slot = 0, width = strip_width_; slot < patch.slots; ++slot) {
    const CodeScale* const scales = &code_scales_[(patch.first_slot + slot) * groups];
    for (size_t first = 0; first < width; first += kTile) {
      const size_t at = slot * width + first;
      if (in_order_) {
        const CodeScale scale = scales[channels[first] / kGroupValues];
        for (size_t i = 0; i < kTile; ++i) visit(at + i, scale);
      } else {
        for (size_t i = 0; i < kTile; ++i)
          visit(at + i, scales[channels[first + i] / kGroupValues]);
      }
    }
  }
}

void StripFrame::widen(Patch patch, const uint16_t* patterns, float* values) const {
  if (is_fp8(plane_->shape().type)) {
    return kernels_->loops.widen_fp8(plane_->precision(), patterns, patch.slots * strip_width_,
                                     values);
  }
  if (code_scales_.empty()) {
    return kernels_->predictor.widen_tamed(plane_->value_half(),
                                           reinterpret_cast<const uint8_t*>(patterns),
                                           patch.slots * strip_width_, values);
  }
  for_each_code(patch, [=](size_t i, const CodeScale& scale) {
    values[i] = scale.group.value_of(patterns[i]);
  });
}

void StripFrame::rotate_pairs(Patch patch, float* values, float direction) const {
  const size_t at =
      patch.strip * strip_width_ % frame_->period() * slots() + patch.first_slot * strip_width_;
  kernels_->strip.rotate_pairs(&cosines_[at], &sines_[at], direction, patch.slots * strip_width_,
                               values);
}

void StripFrame::transform(Patch patch, float* values) {
  if (in_order_)
    return kernels_->strip.hadamard(values, patch.slots * strip_width_, frame_->hadamard);
  head_.resize(strip_width_);
  for (size_t slot = 0; slot < patch.slots; ++slot, values += strip_width_) {
    for (size_t i = 0; i < strip_width_; ++i) head_[frame_->order[i]] = values[i];
    kernels_->strip.hadamard(head_.data(), strip_width_, frame_->hadamard);
    for (size_t i = 0; i < strip_width_; ++i) values[i] = head_[frame_->order[i]];
  }
}

void StripFrame::to_natural(Patch patch, float* values) {
  if (transformed_) transform(patch, values);
  if (has_rope_) rotate_pairs(patch, values, -1);
}

void StripFrame::to_stored(Patch patch, float* values) {
  if (has_rope_) rotate_pairs(patch, values, 1);
  if (transformed_) transform(patch, values);
}

RowForecast StripFrame::forecast(Patch patch, float* predictions, const int32_t* levels,
                                 const int8_t* row_levels) {
  const size_t width = strip_width_;
  levels_.resize(patch.slots * width);
  int32_t* const sums = levels_.data();
  const RowForecast result{.precision = plane_->precision(),
                           .width = levels_.size(),
                           .predictions = predictions,
                           .levels = sums,
                           .row_level = 0};
  if (transformed_ && in_order_ && width % kGroupValues == 0) {
    for (size_t slot = patch.first_slot, at = 0; at < result.width; ++slot, at += width) {
      kernels_->loops.forecast_codes(
          plane_->groups(rows_[slot]) + patch.strip * width / kGroupValues, width, levels,
          row_levels[slot], predictions + at, sums + at);
    }
    return result;
  }
  // The range coder rounds a prediction's size down, and the engine rounded to the nearest.
  const ElementType type = plane_->shape().type;
  const bool is_half = type == ElementType::kF16 || type == ElementType::kBf16;
  const uint32_t half_step = is_half ? 1U << (22 - mantissa_bits(result.precision)) : 0;
  kernels_->strip.forecast(levels, row_levels + patch.first_slot, half_step,
                           {.slots = patch.slots, .width = width}, predictions, sums);
  if (is_fp8(type)) kernels_->loops.add_half_step(result.precision, result.width, predictions);
  if (!code_scales_.empty()) {
    for_each_code(
        patch, [=](size_t i, const CodeScale& scale) { scale.restate(predictions[i], sums[i]); });
  }
  return result;
}

}  // namespace kvtrie
