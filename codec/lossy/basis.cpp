#include "codec/lossy/basis.h"

#include "codec/half.h"
#include "codec/profile/stored_parts.h"

namespace kvtrie {
namespace {

constexpr float kLeastDiagonal = 0x1p-30F;

void write_plane(const BasisPlane& plane, ByteWriter& out) {
  out.varint(plane.index);
  write_frame(plane.frame, out);
  out.varint(plane.head);
  out.u32(std::bit_cast<uint32_t>(plane.limit));
  out.bytes(bytes_of(plane.means));
  for (size_t place = 0; place < plane.width(); ++place) {
    const std::span row = std::span(plane.shapes).subspan(place * plane.head, plane.head);
    out.bytes(bytes_of(row.subspan(place % plane.head)));
  }
}

BasisPlane read_plane(ByteReader& in, std::span<const uint32_t> widths) {
  BasisPlane plane;
  plane.index = in.bounded(static_cast<uint32_t>(widths.size() - 1), "plane");
  const uint32_t width = widths[plane.index];
  if (width == 0 || width > kMaxPredictedWidth) in.corrupt("a width is out of range");
  plane.frame = read_frame(in, width);
  plane.head = in.bounded(kMaxHead, "head size");
  if (plane.head == 0 || plane.head % kTile != 0 || width % plane.head != 0)
    in.corrupt("a head does not fit its plane");
  std::vector<float> factors;
  read_factors(in, 1, factors);
  plane.limit = factors[0];
  read_factors(in, width, plane.means);
  read_factors(in, width * (plane.head + 1) / 2, factors);
  plane.shapes.resize(width * plane.head);
  for (size_t place = 0, at = 0; place < width; ++place) {
    const size_t diagonal = place % plane.head;
    if (factors[at] < kLeastDiagonal) in.corrupt("a shape has no inverse");
    std::copy_n(&factors[at], plane.head - diagonal, &plane.shapes[place * plane.head + diagonal]);
    at += plane.head - diagonal;
  }
  return plane;
}

// Returns the stored weights of the joint matrix, and then of each group's.
std::vector<ByteView> read_groups(ByteReader& in, size_t tiles, Basis& basis) {
  std::vector<ByteView> stored(1);
  size_t weights = 0;
  const auto skip_matrix = [&](const TileMatrix& matrix) {
    weights += kTileWeights * matrix.tiles * matrix.tiles;
    if (weights > kMaxPredictorWeights) in.corrupt("it has too many weights");
    return skip_weights(in);
  };
  while (tiles > 0) {
    BasisGroup& group = basis.groups.emplace_back();
    group.matrix.tiles =
        in.bounded(std::min(static_cast<uint32_t>(tiles), kMaxGroupTiles), "group");
    if (group.matrix.tiles == 0) in.corrupt("a group is empty");
    tiles -= group.matrix.tiles;
    group.joined =
        in.bounded(std::min(group.matrix.tiles, kMaxGroupTiles - basis.joint.tiles), "joined part");
    basis.joint.tiles += group.joined;
    stored.push_back(skip_matrix(group.matrix));
  }
  stored.front() = skip_matrix(basis.joint);
  return stored;
}

void read_chains(ByteReader& in, size_t tiles, Basis& basis) {
  std::vector<uint32_t> left{basis.joint.tiles};
  for (const BasisGroup& group : basis.groups) left.push_back(group.matrix.tiles - group.joined);
  read_array(in, tiles, basis.chains);
  for (const uint16_t chain : basis.chains) {
    if (chain >= left.size() || left[chain]-- == 0) in.corrupt("a tile has nowhere to go");
  }
}

TileMatrix transposed(const TileMatrix& matrix) {
  TileMatrix result{.tiles = matrix.tiles,
                    .weights = AlignedVector<int16_t>(matrix.weights.size())};
  for (size_t a = 0; a < matrix.tiles; ++a) {
    for (size_t b = 0; b < matrix.tiles; ++b) {
      const int16_t* const from = &matrix.weights[(b * matrix.tiles + a) * kTileWeights];
      int16_t* const to = &result.weights[(a * matrix.tiles + b) * kTileWeights];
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

Bytes encode_basis(const Basis& basis) {
  Bytes bytes;
  ByteWriter out(bytes);
  for (const BasisPlane& plane : basis.planes) write_plane(plane, out);
  for (const BasisGroup& group : basis.groups) {
    out.varint(group.matrix.tiles);
    out.varint(group.joined);
    write_weights(group.matrix.weights, Packing::kCounts, out);
  }
  write_weights(basis.joint.weights, Packing::kCounts, out);
  out.bytes(bytes_of(basis.chains));
  out.bytes(bytes_of(basis.spreads));
  for (const SymbolTable& table : basis.tables) table.write(out);
  out.varint(basis.importance.size());
  out.bytes(bytes_of(basis.importance));
  out.varint(basis.first_age);
  out.varint(basis.age_levels.size());
  out.bytes(bytes_of(basis.age_levels));
  return bytes;
}

Basis read_basis(ByteView bytes, std::span<const uint32_t> widths, const RunJobs& run) {
  ByteReader in(bytes, "a profile");
  Basis basis;
  size_t width = 0;
  std::vector<bool> seen(widths.size());
  while (basis.planes.size() < widths.size()) {
    const BasisPlane& plane = basis.planes.emplace_back(read_plane(in, widths));
    if (seen[plane.index]) in.corrupt("it has a plane twice");
    seen[plane.index] = true;
    width += plane.width();
    if (width > kMaxBasisWidth) in.corrupt("its rows are too wide");
  }
  const std::vector<ByteView> weights = read_groups(in, width / kTile, basis);
  read_chains(in, width / kTile, basis);
  read_array(in, width, basis.spreads);
  for (size_t t = 0; t < kSymbolTables; ++t) basis.tables.push_back(SymbolTable::read(in));
  read_factors(in, in.bounded(width + 1, "importance"), basis.importance);
  basis.first_age = in.bounded(kMaxAges, "age");
  read_array(in, in.bounded(kMaxAges, "age"), basis.age_levels);
  in.finish();
  run(weights.size(), [&](size_t m) {
    TileMatrix& matrix = m == 0 ? basis.joint : basis.groups[m - 1].matrix;
    read_weights(weights[m], kTileWeights * matrix.tiles * matrix.tiles, matrix.weights);
  });
  return basis;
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
    InverseBasis made{.joint = transposed(joint)};
    for (const BasisPlane& plane : planes)
      made.shapes.push_back(invert_shapes(plane.shapes, plane.head));
    for (const BasisGroup& group : groups) made.groups.push_back(transposed(group.matrix));
    inverse_ = std::move(made);
  });
  return inverse_;
}

}  // namespace kvtrie
