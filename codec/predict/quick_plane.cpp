#include "codec/predict/quick_plane.h"

#include <algorithm>

namespace kvtrie {
namespace {

constexpr size_t kCodeGroupBytes = traits(ElementType::kQ8).unit_bytes;

}  // namespace

bool can_be_quick(const PlaneShape& shape) {
  return (shape.type == ElementType::kF16 || shape.type == ElementType::kBf16 ||
          shape.type == ElementType::kQ8) &&
         shape.width() % kQuickMultiple == 0;
}

void QuickPlane::reset(PlaneShape shape, const PlaneModel& model, const Distances& distances,
                       const Kernels& kernels) {
  shape_ = shape;
  model_ = &model;
  distances_ = &distances;
  kernels_ = &kernels;
  row_kernels_ = shape.type == ElementType::kF16    ? kernels.quick.f16
                 : shape.type == ElementType::kBf16 ? kernels.quick.bf16
                                                    : kernels.quick.q8_0;
  const size_t width = shape.width();
  for (AlignedVector<float>* row : {&means_, &previous_gains_, &reference_gains_})
    row->resize(width);
  levels_.resize(width);
  for (size_t c = 0; c < width; ++c) {
    means_[c] = static_cast<float>(model.means[c]) * mean_step(model.levels[c]);
    previous_gains_[c] = static_cast<float>(model.previous_gains[c]) / kUnitGain;
    reference_gains_[c] = static_cast<float>(model.reference_gains[c]) / kUnitGain;
    levels_[c] = model.levels[c] * (1 << 21);
  }
  channels_ = {.width = width,
               .means = means_.data(),
               .previous_gains = previous_gains_.data(),
               .reference_gains = reference_gains_.data(),
               .levels = levels_.data()};
  zeros_.resize(shape.row_bytes);
  // The kernel that widens them takes whole vectors.
  const size_t scales = shape.type == ElementType::kQ8 ? rows() * groups() + kChannelMultiple : 0;
  scale_patterns_.resize(scales / kChannelMultiple * kChannelMultiple);
  scales_.resize(scale_patterns_.size());
}

// The format needs a scale that is not finite to become 0, as it does in this kernel.
void QuickPlane::widen_scales() {
  kernels_->predictor.widen_tamed(Half::kF16, bytes_of(scale_patterns_).data(), scales_.size(),
                                  scales_.data());
}

void QuickPlane::load_scales(const uint8_t* plane) {
  for (size_t g = 0, count = rows() * groups(); g < count; ++g)
    scale_patterns_[g] = load<uint16_t>(plane + g * kCodeGroupBytes);
  widen_scales();
}

void QuickPlane::read_scales(StreamReader& streams, uint8_t* plane) {
  const size_t count = groups();
  const size_t coded_rows =
      rows() - static_cast<size_t>(std::ranges::count(model_->row_levels, kCopyRow));
  const uint8_t* lows = streams.take(Stream::kByte0, coded_rows * count).data();
  const uint8_t* highs = streams.take(Stream::kByte1, coded_rows * count).data();
  for (size_t r = 0; r < rows(); ++r) {
    uint16_t* const patterns = &scale_patterns_[r * count];
    if (is_copy(r)) {
      std::copy_n(patterns - (*distances_)[r] * count, count, patterns);
      continue;
    }
    for (size_t g = 0; g < count; ++g) {
      patterns[g] = static_cast<uint16_t>(*lows++ | *highs++ << 8);
      store(patterns[g], plane + (r * count + g) * kCodeGroupBytes);
    }
  }
  widen_scales();
}

inline QuickRow QuickPlane::row_of(const uint8_t* plane, size_t row) const {
  const size_t previous = row == 0 ? 0 : row - 1;
  const size_t reference = row - (*distances_)[row];
  const auto values = [&](size_t r) {
    return row == 0 ? zeros_.data() : plane + r * shape_.row_bytes;
  };
  const auto weight = [&](int8_t stored) {
    return row == 0 ? 0 : static_cast<float>(stored) / kUnitWeight;
  };
  const auto scales = [&](size_t r) { return scales_.empty() ? nullptr : &scales_[r * groups()]; };
  return {.previous = values(previous),
          .reference = values(reference),
          .previous_weight = weight(model_->previous_weights[row]),
          .reference_weight = weight(model_->reference_weights[row]),
          .level = model_->row_levels[row],
          .scales = scales(row),
          .previous_scales = scales(previous),
          .reference_scales = scales(reference)};
}

bool QuickPlane::encode(const uint8_t* plane, QuickEncoder& coder) {
  if (!scales_.empty()) load_scales(plane);
  for (size_t r = rows(); r-- > 0;) {
    if (!is_copy(r) &&
        !row_kernels_.encode(channels_, row_of(plane, r), plane + r * shape_.row_bytes, coder))
      return false;
  }
  return true;
}

void QuickPlane::decode(StreamReader& streams, QuickDecoder& coder, uint8_t* plane) {
  if (!scales_.empty()) read_scales(streams, plane);
  for (size_t r = 0; r < rows(); ++r) {
    uint8_t* const row = plane + r * shape_.row_bytes;
    if (is_copy(r)) {
      std::copy_n(row - size_t{(*distances_)[r]} * shape_.row_bytes, shape_.row_bytes, row);
      continue;
    }
    if (!row_kernels_.decode(channels_, row_of(plane, r), coder, row))
      fail(ErrorKind::kCorrupt, "a block is malformed: a prediction is out of range");
  }
}

}  // namespace kvtrie
