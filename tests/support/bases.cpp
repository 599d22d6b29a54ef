#include "tests/support/bases.h"

#include <cmath>

namespace kvtrie::test {
namespace {

// Hadamard's with its columns moved on by one, so that it is not its own transpose.
BasisMatrix orthogonal(uint32_t tiles, uint32_t inputs, uint32_t joined) {
  BasisMatrix matrix;
  matrix.inputs = inputs;
  matrix.outputs = tiles;
  matrix.joined = joined;
  matrix.weights.resize(matrix.size());
  const int size = (1 << kWeightBits) / (tiles == 1 ? 4 : 8);
  for (size_t input = 0; input < inputs * kTile; ++input) {
    for (size_t output = 0; output < tiles * kTile; ++output) {
      const bool odd = std::popcount(input & (output + 1) % (tiles * kTile)) % 2 != 0;
      matrix.at(input, output) = static_cast<int16_t>(odd ? -size : size);
    }
  }
  return matrix;
}

}  // namespace

Basis made_up_basis(size_t planes, uint32_t width, const Frame& frame, uint32_t first_age,
                    size_t ages) {
  Basis basis{.spreads = std::vector<int8_t>(planes * width, ages == 0 ? 4 : -16),
              .first_age = first_age,
              .age_levels = std::vector<int8_t>(ages, first_age == 0 ? -32 : -16)};
  const uint32_t head = width % 32 == 0 ? 32 : 16;
  for (auto index = static_cast<uint32_t>(planes); index-- > 0;) {
    BasisPlane plane{.index = index,
                     .frame = frame,
                     .head = head,
                     .limit = 100,
                     .means = std::vector(width, ages == 0 ? 0.25F : 0),
                     .shapes = AlignedVector<float>(width * head)};
    for (size_t place = 0; place < width; ++place) {
      plane.shapes[place * head + head - 1] = 0.0625F;
      plane.shapes[place * head + place % head] = 1;
    }
    basis.planes.push_back(std::move(plane));
  }
  const uint32_t group_tiles = basis.width() % 64 == 0 ? 4 : 1;
  const size_t groups = basis.width() / kTile / group_tiles;
  const uint32_t joined = groups >= 4 ? 4 : 1;
  for (size_t g = 0; g < groups; ++g)
    basis.matrices.push_back(orthogonal(group_tiles, group_tiles, g < joined ? 1 : 0));
  basis.matrices.push_back(orthogonal(joined, joined, 0));
  basis.chains.assign(joined, static_cast<uint32_t>(groups));
  for (uint32_t tile = 0; tile < group_tiles; ++tile) {
    for (uint32_t g = 0; g < groups; ++g) {
      if (tile >= basis.matrices[g].joined) basis.chains.push_back(g);
    }
  }
  for (uint64_t t = 0; t < kSymbolTables; ++t) {
    SizeCounts counts{1 << 24};
    for (size_t size = 1; size < counts.size(); ++size)
      counts[size] = counts[size - 1] * (size == 1 ? 2 : 1) * (t * t + 6) / 700;
    basis.tables.push_back(SymbolTable::fitted(counts));
  }
  if (ages == 0) basis.importance = {0, 0.5F};
  return basis;
}

Basis made_wide(Basis basis) {
  const uint32_t group_tiles = basis.matrices.front().outputs;
  const auto groups = static_cast<uint32_t>(basis.matrices.size() - 1);
  basis.layout = BasisLayout::kWide;
  // The joint matrix hands its strongest tile on to a third stage.
  basis.matrices.back().joined = 1;
  basis.matrices.push_back(orthogonal(1, 1, 0));
  basis.chains.assign(basis.matrices[groups].inputs, groups);
  basis.chains.front() = groups + 1;
  for (uint32_t g = 0; g < groups; ++g) {
    BasisMatrix& group = basis.matrices[g];
    group = orthogonal(group_tiles, std::max(group.joined, group_tiles / 2), group.joined);
    group.scale = 128;
    basis.chains.insert(basis.chains.end(), group.inputs - group.joined, g);
  }
  for (uint32_t tile = groups * group_tiles; tile-- > 0;) basis.chains.push_back(groups + 2 + tile);
  basis.spreads.resize(kTile * basis.tiles(), basis.spreads.front());
  return basis;
}

std::vector<float> values_of(const BlockShape& shape, ByteView content) {
  const size_t width = shape.planes.front().width();
  std::vector<float> values(shape.rows * shape.planes.size() * width);
  PlaneValues plane;
  for (size_t p = 0, at = 0; p < shape.planes.size(); at += shape.plane_bytes(p++)) {
    plane.reset(shape.planes[p], shape.rows, default_kernels());
    plane.load_plane(&content[at]);
    for (size_t r = 0; r < shape.rows; ++r)
      plane.widen_row(r, &values[(r * shape.planes.size() + p) * width]);
  }
  return values;
}

double rms_difference(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(sum / static_cast<double>(a.size()));
}

}  // namespace kvtrie::test
