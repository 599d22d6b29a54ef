// This writes and reads the two layouts of a basis (spec, "Bases" and "Wide bases").

#include <cmath>

#include "codec/kernels/predictor.h"
#include "codec/lossy/basis.h"
#include "codec/profile/stored_parts.h"

namespace kvtrie {
namespace {

constexpr float kLeastDiagonal = 0x1p-30F;
// The matrices of a wide basis have at most this many outputs for each place (spec, "Limits").
constexpr size_t kMaxOutputsForPlace = 4;

size_t triangle_entries(const BasisPlane& plane) { return plane.width() * (plane.head + 1) / 2; }

void write_plane(const BasisPlane& plane, BasisLayout layout, ByteWriter& out) {
  out.varint(plane.index);
  write_frame(plane.frame, out);
  out.varint(plane.head);
  out.u32(std::bit_cast<uint32_t>(plane.limit));
  out.bytes(bytes_of(plane.means));
  std::vector<float> entries;
  for (size_t place = 0; place < plane.width(); ++place) {
    const std::span row = std::span(plane.shapes).subspan(place * plane.head, plane.head);
    std::ranges::copy(row.subspan(place % plane.head), std::back_inserter(entries));
  }
  if (layout == BasisLayout::kSquare) return out.bytes(bytes_of(entries));
  std::vector<int16_t> halves(entries.size());
  std::ranges::transform(entries, halves.begin(), [](float entry) {
    return static_cast<int16_t>((std::bit_cast<uint32_t>(entry) + 0x8000) >> 16);
  });
  write_weights(halves, Packing::kMatches, out, Packing::kMatches);
}

// The joint matrix is the last in memory, and has the number 0 in the chains that are stored.
void write_square_matrices(const Basis& basis, ByteWriter& out) {
  for (const BasisMatrix& matrix : basis.matrices) {
    if (&matrix != &basis.matrices.back()) {
      out.varint(matrix.outputs);
      out.varint(matrix.joined);
    }
    write_weights(matrix.weights, Packing::kCounts, out);
  }
  for (const uint32_t chain : basis.chains)
    out.u16(static_cast<uint16_t>((chain + 1) % basis.matrices.size()));
}

void write_wide_matrices(const Basis& basis, ByteWriter& out) {
  std::vector<int16_t> multiples;
  for (const BasisMatrix& matrix : basis.matrices) {
    for (const uint32_t tiles : {matrix.outputs, matrix.inputs, matrix.joined}) out.varint(tiles);
    out.u8(matrix.scale);
    multiples.resize(matrix.size());
    std::ranges::transform(matrix.weights, multiples.begin(), [&](int16_t weight) {
      return static_cast<int16_t>(weight / std::max<int>(matrix.scale, 1));
    });
    // Nearly all the high bytes are 0, and Huffman's code would take a bit for each.
    write_weights(multiples, Packing::kMatches, out);
  }
  out.bytes(bytes_of(basis.chains));
}

// Whatever is packed stays so until all the rest has been read, and is known to be within the
// limits.
class BasisReader {
 public:
  BasisReader(ByteView bytes, BasisLayout layout)
      : in_(bytes, "a profile"), basis_{.layout = layout} {}

  Basis read(std::span<const uint32_t> widths, const RunJobs& run) && {
    const uint32_t place_tiles = read_planes(widths);
    is_wide() ? read_wide_matrices(place_tiles) : read_square_matrices(place_tiles);
    check_chains(is_wide() ? place_tiles : 0);
    const size_t width = kTile * basis_.tiles();
    read_array(in_, width, basis_.spreads);
    for (size_t t = 0; t < kSymbolTables; ++t) basis_.tables.push_back(SymbolTable::read(in_));
    read_factors(in_, in_.bounded(width + 1, "importance"), basis_.importance);
    basis_.first_age = in_.bounded(kMaxAges, "age");
    read_array(in_, in_.bounded(kMaxAges, "age"), basis_.age_levels);
    in_.finish();
    run(packed_shapes_.size(), [&](size_t p) { unpack_shapes(p); });
    run(packed_matrices_.size(), [&](size_t m) { unpack_matrix(m); });
    return std::move(basis_);
  }

 private:
  bool is_wide() const { return basis_.layout == BasisLayout::kWide; }

  ByteView skip(size_t weights) {
    weights_ += weights;
    if (weights_ > kMaxPredictorWeights) in_.corrupt("it has too many weights");
    return skip_weights(in_);
  }

  void set_shapes(std::span<const float> entries, BasisPlane& plane) const {
    plane.shapes.resize(plane.width() * plane.head);
    for (size_t place = 0, at = 0; place < plane.width(); ++place) {
      const size_t diagonal = place % plane.head;
      if (entries[at] < kLeastDiagonal) in_.corrupt("a shape has no inverse");
      std::copy_n(&entries[at], plane.head - diagonal,
                  &plane.shapes[place * plane.head + diagonal]);
      at += plane.head - diagonal;
    }
  }

  BasisPlane read_plane(std::span<const uint32_t> widths) {
    BasisPlane plane;
    plane.index = in_.bounded(static_cast<uint32_t>(widths.size() - 1), "plane");
    const uint32_t width = widths[plane.index];
    if (width == 0 || width > kMaxPredictedWidth) in_.corrupt("a width is out of range");
    plane.frame = read_frame(in_, width);
    plane.head = in_.bounded(kMaxHead, "head size");
    if (plane.head == 0 || plane.head % kTile != 0 || width % plane.head != 0)
      in_.corrupt("a head does not fit its plane");
    std::vector<float> factors;
    read_factors(in_, 1, factors);
    plane.limit = factors[0];
    read_factors(in_, width, plane.means);
    if (is_wide()) {
      packed_shapes_.push_back(skip(triangle_entries(plane)));
    } else {
      read_factors(in_, triangle_entries(plane), factors);
      set_shapes(factors, plane);
    }
    return plane;
  }

  // Returns the number of their tiles.
  uint32_t read_planes(std::span<const uint32_t> widths) {
    size_t places = 0;
    std::vector<bool> seen(widths.size());
    while (basis_.planes.size() < widths.size()) {
      const BasisPlane& plane = basis_.planes.emplace_back(read_plane(widths));
      if (seen[plane.index]) in_.corrupt("it has a plane twice");
      seen[plane.index] = true;
      places += plane.width();
      if (places > (is_wide() ? kMaxWidePlaces : kMaxSquarePlaces))
        in_.corrupt("its rows are too wide");
    }
    return static_cast<uint32_t>(places / kTile);
  }

  // Begins a matrix, whose outputs are taken from the tiles that are `left`.
  BasisMatrix& read_outputs(uint32_t& left) {
    BasisMatrix& matrix = basis_.matrices.emplace_back();
    matrix.outputs = in_.bounded(std::min(left, kMaxGroupTiles), "group");
    if (matrix.outputs == 0) in_.corrupt("a group is empty");
    left -= matrix.outputs;
    return matrix;
  }

  void read_square_matrices(uint32_t place_tiles) {
    uint32_t joined = 0;
    for (uint32_t left = place_tiles; left > 0;) {
      BasisMatrix& group = read_outputs(left);
      group.inputs = group.outputs;
      group.joined = in_.bounded(std::min(group.inputs, kMaxGroupTiles - joined), "joined part");
      joined += group.joined;
      packed_matrices_.push_back(skip(group.size()));
    }
    const auto groups = static_cast<uint32_t>(basis_.matrices.size());
    BasisMatrix& joint = basis_.matrices.emplace_back();
    joint.inputs = joint.outputs = joined;
    packed_matrices_.push_back(skip(joint.size()));
    std::vector<uint16_t> chains;
    read_array(in_, place_tiles, chains);
    for (const uint32_t chain : chains)
      basis_.chains.push_back(chain == 0 ? groups : chain <= groups ? chain - 1 : chain);
  }

  void read_wide_matrices(uint32_t place_tiles) {
    size_t outputs = 0;
    size_t tiles = place_tiles;
    for (uint32_t left = place_tiles; left > 0;) {
      BasisMatrix& matrix = read_outputs(left);
      outputs += matrix.outputs;
      if (outputs > kMaxOutputsForPlace * place_tiles) in_.corrupt("it has too many matrices");
      matrix.inputs = in_.bounded(matrix.outputs, "input count");
      matrix.joined = in_.bounded(matrix.inputs, "joined part");
      matrix.scale = in_.u8();
      left += matrix.joined;
      tiles += matrix.inputs - matrix.joined;
      packed_matrices_.push_back(skip(matrix.size()));
    }
    read_array(in_, tiles, basis_.chains);
  }

  void check_chains(size_t residual_tiles) const {
    std::vector<uint32_t> left(basis_.matrices.size() + residual_tiles, 1);
    std::ranges::transform(basis_.matrices, left.begin(),
                           [](const BasisMatrix& matrix) { return matrix.inputs - matrix.joined; });
    for (const uint32_t chain : basis_.chains) {
      if (chain >= left.size() || left[chain]-- == 0) in_.corrupt("a tile has nowhere to go");
    }
  }

  void unpack_shapes(size_t index) {
    BasisPlane& plane = basis_.planes[index];
    AlignedVector<int16_t> halves;
    read_weights(packed_shapes_[index], triangle_entries(plane), halves);
    std::vector<float> entries(halves.size());
    std::ranges::transform(halves, entries.begin(), [](int16_t half) {
      return std::bit_cast<float>(uint32_t{static_cast<uint16_t>(half)} << 16);
    });
    if (!std::ranges::all_of(entries, [](float x) { return std::fabs(x) <= kLargestFitted; }))
      in_.corrupt("a shape is out of range");
    set_shapes(entries, plane);
  }

  void unpack_matrix(size_t index) {
    BasisMatrix& matrix = basis_.matrices[index];
    read_weights(packed_matrices_[index], matrix.size(), matrix.weights, matrix.scale);
  }

  ByteReader in_;
  Basis basis_;
  size_t weights_ = 0;
  std::vector<ByteView> packed_shapes_;
  std::vector<ByteView> packed_matrices_;
};

}  // namespace

Bytes encode_basis(const Basis& basis) {
  Bytes bytes;
  ByteWriter out(bytes);
  for (const BasisPlane& plane : basis.planes) write_plane(plane, basis.layout, out);
  basis.layout == BasisLayout::kWide ? write_wide_matrices(basis, out)
                                     : write_square_matrices(basis, out);
  out.bytes(bytes_of(basis.spreads));
  for (const SymbolTable& table : basis.tables) table.write(out);
  out.varint(basis.importance.size());
  out.bytes(bytes_of(basis.importance));
  out.varint(basis.first_age);
  out.varint(basis.age_levels.size());
  out.bytes(bytes_of(basis.age_levels));
  return bytes;
}

Basis read_basis(ByteView bytes, std::span<const uint32_t> widths, BasisLayout layout,
                 const RunJobs& run) {
  return BasisReader(bytes, layout).read(widths, run);
}

}  // namespace kvtrie
