#include "codec/lossy/basis.h"

#include <algorithm>

#include "codec/half.h"

namespace kvtrie {
namespace {

TileMatrix transposed(const TileMatrix& matrix) {
  TileMatrix result{.inputs = matrix.outputs,
                    .outputs = matrix.inputs,
                    .weights = AlignedVector<int16_t>(matrix.size())};
  for (size_t a = 0; a < matrix.inputs; ++a) {
    for (size_t b = 0; b < matrix.outputs; ++b) {
      const int16_t* const from = &matrix.weights[(b * matrix.inputs + a) * kTileWeights];
      int16_t* const to = &result.weights[(a * matrix.outputs + b) * kTileWeights];
      for (size_t i = 0; i < kTile; ++i) {
        for (size_t j = 0; j < kTile; ++j) to[weight_index(i, j)] = from[weight_index(j, i)];
      }
    }
  }
  return result;
}

}  // namespace

float size_of_level(int level) {
  constexpr std::array kEighths{0x1p0F,      0x1.172cp0F, 0x1.307p0F,  0x1.4bfep0F,
                                0x1.6a0ap0F, 0x1.8acep0F, 0x1.ae8ap0F, 0x1.d582p0F};
  return kEighths[level & 7] * power_of_two(level >> 3);
}

size_t Basis::places() const {
  size_t count = 0;
  for (const BasisPlane& plane : planes) count += plane.width();
  return count;
}

AlignedVector<float> invert_shapes(std::span<const float> shapes, size_t head) {
  AlignedVector<float> inverses(shapes.size());
  std::vector<double> row(head);
  for (size_t place = 0; place < shapes.size() / head; ++place) {
    const float* const shape = &shapes[place / head * head * head];
    std::ranges::fill(row, 0);
    row[place % head] = 1;
    for (size_t i = place % head; i < head; ++i) {
      // Only a malformed shape comes near the bound.
      const double factor = std::clamp(row[i] / shape[i * head + i], -0x1p30, 0x1p30);
      inverses[place * head + i] = static_cast<float>(factor);
      for (size_t j = i + 1; j < head; ++j) row[j] -= factor * shape[i * head + j];
    }
  }
  return inverses;
}

const InverseBasis& LoadedBasis::inverse() const {
  std::call_once(once_, [this] {
    InverseBasis made;
    for (const BasisPlane& plane : planes)
      made.shapes.push_back(invert_shapes(plane.shapes, plane.head));
    for (const TileMatrix& matrix : matrices) made.matrices.push_back(transposed(matrix));
    inverse_ = std::move(made);
  });
  return inverse_;
}

}  // namespace kvtrie
