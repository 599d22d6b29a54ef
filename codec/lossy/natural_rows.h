#pragma once

#include "codec/block_aids.h"
#include "codec/lossy/basis.h"
#include "codec/predict/float_rows.h"

namespace kvtrie {

// LossyAids are what a lossy block is coded with. Its decoder needs the same.
struct LossyAids {
  const LoadedBasis* basis = nullptr;
  RowOrigin origin;
  ByteView base;  // the content that it refines, if it is a refinement
};

// A RowRange is some rows of one plane of a block, as floats. It has all of the plane's channels,
// or a **strip** of them, which is whole periods and groups.
struct RowRange {
  size_t first = 0;
  size_t count = 0;
  float* values = nullptr;
  size_t stride = 0;
  size_t first_channel = 0;
  size_t channels = 0;
};

// Converts between a block's content and its natural rows, from which the planes' means and any
// base are subtracted (spec, "Synthesis").
class NaturalRows {
 public:
  explicit NaturalRows(const Kernels& kernels) : kernels_(kernels), floats_(kernels) {}

  // The arguments must outlive the calls below.
  void begin_block(const BlockShape& shape, std::span<const BasisPlane> planes, RowOrigin origin,
                   ByteView base);
  // Fills `rows` with natural values of the plane `index`, which counts in the basis's order.
  void read(ByteView content, size_t index, RowRange rows);
  // Stores `rows` in the content, after adding `means`, which are the strip's, in place of the
  // plane's own. It overwrites `rows`.
  void write(size_t index, RowRange rows, const float* means, ByteSpan content);

 private:
  // Returns the offset of the range's first value in the content.
  size_t begin_plane(const BasisPlane& plane, RowRange rows, float direction);
  void rotate_pairs(float* values, size_t row);

  const Kernels& kernels_;
  FloatRows floats_;
  BlockShape shape_;
  std::span<const BasisPlane> planes_;
  RowOrigin origin_;
  ByteView base_;
  std::vector<size_t> offsets_;  // of the planes in the content
  // These describe the current plane.
  const BasisPlane* plane_ = nullptr;
  PlaneShape stored_;  // of the strip
  bool has_rope_ = false;
  bool in_order_ = false;
  bool transformed_ = false;
  // The cosines and sines below were computed for these turns and this direction.
  std::vector<uint32_t> angle_turns_;
  float angle_direction_ = 0;
  AlignedVector<float> cosines_;  // by row of the block and place in the period
  AlignedVector<float> sines_;
  std::vector<float> row_;
  std::vector<float> base_row_;
};

}  // namespace kvtrie
