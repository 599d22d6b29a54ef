#include "codec/predict/plane_values.h"

#include <algorithm>

namespace kvtrie {
namespace {

// One of ggml's groups has the scales, for 5 bits a word of fifth bits, then bytes whose low
// nibbles are the first 16 values and whose high nibbles are the rest.
constexpr size_t kNibbleBytes = kGroupValues / 2;

void split_group(const ElementTraits& type, const uint8_t* __restrict group,
                 uint16_t* __restrict patterns) {
  const uint8_t* const codes = group + type.scale_bytes;
  if (type.code_bits == 8) {
    for (size_t i = 0; i < kGroupValues; ++i)
      patterns[i] = pattern_of(static_cast<int8_t>(codes[i]));
    return;
  }
  const uint8_t* const nibbles = group + type.unit_bytes - kNibbleBytes;
  for (size_t i = 0; i < kNibbleBytes; ++i) {
    patterns[i] = nibbles[i] & 15;
    patterns[i + kNibbleBytes] = nibbles[i] >> 4;
  }
  if (type.code_bits == 5) {
    const auto fifths = load<uint32_t>(codes);
    for (size_t i = 0; i < kGroupValues; ++i) patterns[i] |= (fifths >> i & 1) << 4;
  }
  const int32_t middle = 1 << (type.code_bits - 1);
  for (size_t i = 0; i < kGroupValues; ++i) patterns[i] = pattern_of(patterns[i] - middle);
}

void join_group(const ElementTraits& type, const uint16_t* __restrict patterns,
                uint8_t* __restrict group) {
  uint8_t* const codes = group + type.scale_bytes;
  if (type.code_bits == 8) {
    for (size_t i = 0; i < kGroupValues; ++i) codes[i] = static_cast<uint8_t>(code_of(patterns[i]));
    return;
  }
  const int32_t middle = 1 << (type.code_bits - 1);
  std::array<uint8_t, kGroupValues> stored{};
  for (size_t i = 0; i < kGroupValues; ++i) {
    stored[i] = static_cast<uint8_t>(code_of(patterns[i]) + middle);
  }
  uint8_t* const nibbles = group + type.unit_bytes - kNibbleBytes;
  for (size_t i = 0; i < kNibbleBytes; ++i) {
    nibbles[i] = static_cast<uint8_t>((stored[i] & 15) | stored[i + kNibbleBytes] << 4);
  }
  if (type.code_bits == 5) {
    uint32_t fifths = 0;
    for (size_t i = 0; i < kGroupValues; ++i) fifths |= (stored[i] >> 4 & 1U) << i;
    store(fifths, codes);
  }
}

GroupScale scale_of(const ElementTraits& type, const uint8_t* group) {
  const auto finite = [](const uint8_t* bytes) {
    const auto pattern = load<uint16_t>(bytes);
    return (pattern & 0x7c00) == 0x7c00 ? 0 : widen(Half::kF16, pattern);
  };
  const float scale = finite(group);
  if (type.scale_bytes == 2) return {.scale = scale, .offset = 0};
  const auto middle = static_cast<float>(1 << (type.code_bits - 1));
  return {.scale = scale, .offset = finite(group + 2) + middle * scale};
}

}  // namespace

void PlaneValues::reset(PlaneShape shape, size_t rows, const Kernels& kernels) {
  kernels_ = &kernels;
  shape_ = shape;
  rows_ = rows;
  width_ = shape.width();
  const size_t count = rows * width_;
  own_patterns_ = own_values_ = {};
  groups_ = {};
  if (is_quantised(shape.type) || is_fp8(shape.type)) {
    const std::span<uint16_t> both = half_scratch_.take(2 * count);
    own_patterns_ = both.first(count);
    own_values_ = both.last(count);
    if (is_quantised(shape.type)) groups_ = group_scratch_.take(count / kGroupValues);
  } else if (shape.type == ElementType::kF32) {
    own_patterns_ = own_values_ = half_scratch_.take(count);
  }
}

void PlaneValues::point_at(const uint8_t* plane) {
  plane_ = plane;
  patterns_ = own_patterns_.empty() ? plane : bytes_of(own_patterns_).data();
  values_ = own_values_.empty() ? plane : bytes_of(own_values_).data();
}

void PlaneValues::load_plane(const uint8_t* plane) {
  point_at(plane);
  if (is_fp8(shape_.type)) return split_fp8(0, rows_);
  if (shape_.type == ElementType::kF32) {
    uint16_t* const highs = own_patterns_.data();
    for (size_t i = 0; i < rows_ * width_; ++i) highs[i] = load<uint16_t>(plane + 4 * i + 2);
  }
  if (groups_.empty()) return;
  const ElementTraits& type = traits(shape_.type);
  for (size_t g = 0; g < groups_.size(); ++g) {
    split_group(type, plane + g * type.unit_bytes, &own_patterns_[g * kGroupValues]);
  }
  for (size_t row = 0; row < rows_; ++row) {
    begin_row(row);
    dequantise(row);
  }
}

void PlaneValues::open_output(uint8_t* plane) {
  output_ = plane;
  point_at(plane);
}

void PlaneValues::begin_row(size_t row) {
  if (groups_.empty()) return;
  const ElementTraits& type = traits(shape_.type);
  const size_t count = width_ / kGroupValues;
  for (size_t g = row * count; g < (row + 1) * count; ++g) {
    groups_[g] = scale_of(type, plane_ + g * type.unit_bytes);
  }
}

uint8_t* PlaneValues::output_patterns(size_t row) {
  return (own_patterns_.empty() ? output_ : writable_bytes_of(own_patterns_).data()) +
         2 * row * width_;
}

void PlaneValues::end_row(size_t row) {
  if (own_patterns_.empty()) return;
  const uint16_t* const patterns = &own_patterns_[row * width_];
  uint8_t* const bytes = output_ + row * shape_.row_bytes;
  if (is_fp8(shape_.type)) {
    kernels_->loops.join_fp8(patterns, width_, bytes);
    return split_fp8(row, 1);
  }
  if (groups_.empty()) {
    for (size_t c = 0, width = width_; c < width; ++c) store(patterns[c], bytes + 4 * c + 2);
    return;
  }
  const ElementTraits& type = traits(shape_.type);
  for (size_t g = 0; g < width_ / kGroupValues; ++g) {
    join_group(type, patterns + g * kGroupValues, bytes + g * type.unit_bytes);
  }
  dequantise(row);
}

void PlaneValues::copy_row(size_t from, size_t to) {
  std::copy_n(row_bytes(from), shape_.row_bytes, output_ + to * shape_.row_bytes);
  if (!own_values_.empty())
    std::copy_n(&own_values_[from * width_], width_, &own_values_[to * width_]);
}

const GroupScale* PlaneValues::groups(size_t row) const {
  return groups_.empty() ? nullptr : &groups_[row * width_ / kGroupValues];
}

void PlaneValues::widen_row(size_t row, float* values) const {
  if (groups_.empty())
    return kernels_->predictor.widen_tamed(value_half(), this->values(row), width_, values);
  for (size_t first = 0; first < width_; first += kGroupValues) {
    const GroupScale group = groups(row)[first / kGroupValues];
    const uint16_t* const codes = &own_patterns_[row * width_ + first];
    for (size_t i = 0; i < kGroupValues; ++i) values[first + i] = group.value_of(codes[i]);
  }
}

void PlaneValues::dequantise(size_t row) {
  kernels_->loops.dequantise(groups(row), width_, &own_patterns_[row * width_],
                             &own_values_[row * width_]);
}

void PlaneValues::split_fp8(size_t first_row, size_t count) {
  kernels_->loops.split_fp8(precision(), row_bytes(first_row), count * width_,
                            &own_patterns_[first_row * width_], &own_values_[first_row * width_]);
}

Spread leftover_spread(ElementType type) {
  const uint32_t taken = type == ElementType::kF32 ? 2 : traits(type).scale_bytes;
  return {.stride = traits(type).unit_bytes, .taken = taken, .ways = 2};
}

Spread plain_spread(ElementType type) {
  const uint32_t unit = is_quantised(type) ? 1 : traits(type).unit_bytes;
  return {.stride = unit, .taken = unit, .ways = unit};
}

}  // namespace kvtrie
