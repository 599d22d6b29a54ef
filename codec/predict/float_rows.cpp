#include "codec/predict/float_rows.h"

#include <algorithm>

namespace kvtrie {

void FloatRows::widen(PlaneShape plane, const uint8_t* row, float* values) {
  if (plane.type == ElementType::kF32) {
    for (size_t c = 0; c < plane.width(); ++c) values[c] = tamed(load<float>(row + 4 * c));
    return;
  }
  if (plane.type == ElementType::kF16 || plane.type == ElementType::kBf16) {
    return kernels_.predictor.widen_tamed(
        plane.type == ElementType::kF16 ? Half::kF16 : Half::kBf16, row, plane.row_bytes / 2,
        values);
  }
  values_.reset(plane, 1, kernels_);
  values_.load_plane(row);
  values_.widen_row(0, values);
}

void FloatRows::narrow(PlaneShape plane, const float* values, uint8_t* row) const {
  const size_t width = plane.width();
  if (plane.type == ElementType::kF32) {
    std::memcpy(row, values, 4 * width);
  } else if (plane.type != ElementType::kQ8) {
    kernels_.transform.narrow(plane.type == ElementType::kF16 ? Half::kF16 : Half::kBf16, values,
                              width, row);
  } else {
    for (const float* const end = values + width; values != end;
         values += kGroupValues, row += traits(ElementType::kQ8).unit_bytes) {
      int32_t largest = 0;
      for (size_t i = 0; i < kGroupValues; ++i)
        largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
      const float wanted = std::bit_cast<float>(largest) / 127;
      kernels_.transform.narrow(Half::kF16, &wanted, 1, row);
      const float scale = kvtrie::widen(Half::kF16, load<uint16_t>(row));
      const float inverse = scale == 0 ? 0 : 1 / scale;
      for (size_t i = 0; i < kGroupValues; ++i) {
        const float code = std::min(std::max(values[i] * inverse, -127.0F), 127.0F);
        row[2 + i] = static_cast<uint8_t>(std::bit_cast<uint32_t>(code + 0x1.8p23F));
      }
    }
  }
}

}  // namespace kvtrie
