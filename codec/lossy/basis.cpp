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
      const int16_t* const from = &matrix.weights[matrix.start_of(a, b)];
      int16_t* const to = &result.weights[result.start_of(b, a)];
      // The weights of two inputs for two outputs lie together, and only their middle two change
      // places.
      for (size_t i = 0; i < kTile; i += 2) {
        for (size_t j = 0; j < kTile; j += 2) {
          const auto four =
              load<uint64_t>(reinterpret_cast<const uint8_t*>(from + weight_index(j, i)));
          store((four & 0xffff'0000'0000'ffff) | (four >> 16 & 0xffff'0000) |
                    (four << 16 & 0xffff'0000'0000),
                reinterpret_cast<uint8_t*>(to + weight_index(i, j)));
        }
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

uint32_t Basis::depth_for(size_t wanted) const {
  size_t tile = 0;
  while (tile < std::min(wanted, tiles()) && !is_residual(tile)) ++tile;
  return static_cast<uint32_t>(tile == wanted ? wanted : tiles());
}

AlignedVector<float> invert_shapes(std::span<const float> shapes, size_t head) {
  AlignedVector<float> inverses(shapes.size());
  for (size_t first = 0; first < shapes.size(); first += head * head) {
    float* const inverse = &inverses[first];
    for (size_t i = head; i-- > 0;) {
      const float* const row = &shapes[first + i * head];
      for (size_t column = i / kTile * kTile; column < head; column += kTile) {
        std::array<float, kTile> sums{};
        if (column <= i) sums[i - column] = 1;
        for (size_t k = i + 1; k < column + kTile; ++k) {
#pragma GCC unroll 4
          for (size_t j = 0; j < kTile; ++j) sums[j] -= row[k] * inverse[k * head + column + j];
        }
        // Only a malformed shape comes near the bound.
        for (size_t j = 0; j < kTile; ++j)
          inverse[i * head + column + j] = std::min(std::max(sums[j] / row[i], -0x1p30F), 0x1p30F);
      }
    }
  }
  return inverses;
}

const std::vector<AlignedVector<float>>& LoadedBasis::inverse_shapes() const {
  return inverse_shapes_.get(
      planes.size(), [&](size_t p) { return invert_shapes(planes[p].shapes, planes[p].head); });
}

const std::vector<TileMatrix>& LoadedBasis::inverse_matrices() const {
  return inverse_matrices_.get(matrices.size(), [&](size_t m) { return transposed(matrices[m]); });
}

const std::vector<ByteMatrix>& LoadedBasis::byte_matrices(const TransformKernels& kernels) const {
  return byte_matrices_.get(matrices.size(), [&](size_t m) {
    const BasisMatrix& matrix = matrices[m];
    ByteMatrix rounded{.weights = AlignedVector<uint8_t>(matrix.size()),
                       .multipliers = std::vector<int32_t>(matrix.outputs * kTile)};
    for (size_t output = 0; output < matrix.outputs; ++output) {
      const size_t start = matrix.start_of(0, output);
      kernels.round_weights(matrix.weights.data() + start, matrix.inputs,
                            rounded.weights.data() + start, &rounded.multipliers[output * kTile]);
    }
    return rounded;
  });
}

const BandTables& LoadedBasis::band_tables() const {
  const auto make = [&](size_t) { return std::make_unique<const OwnedBandTables>(tables); };
  return band_tables_.get(1, make).front()->view();
}

}  // namespace kvtrie
