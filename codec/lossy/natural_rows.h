#pragma once

#include "codec/block_aids.h"
#include "codec/lossy/basis.h"
#include "codec/predict/float_rows.h"

namespace kvtrie {

// What a lossy block is coded with. Its decoder needs the same.
struct LossyAids {
  const LoadedBasis* basis = nullptr;
  RowOrigin origin;
  ByteView base;  // the content that it refines, if it is a refinement
};

// Some rows of one plane of a block, as floats.
struct RowRange {
  size_t first = 0;
  size_t count = 0;
  float* values = nullptr;
  size_t stride = 0;
};

// Between a block's content and its natural rows, from which any base is taken away, and the
// planes' means (spec, "Synthesis").
class NaturalRows {
 public:
  explicit NaturalRows(const Kernels& kernels) : kernels_(kernels), floats_(kernels) {}

  // The arguments must outlive the calls below.
  void begin_block(const BlockShape& shape, std::span<const BasisPlane> planes, RowOrigin origin,
                   ByteView base);
  // `index` counts planes in the basis's order.
  void read(ByteView content, size_t index, RowRange rows);
  // Adds `means`, which stand for the plane's own, and overwrites the rows.
  void write(size_t index, RowRange rows, const float* means, ByteSpan content);

 private:
  // Returns the offset of the range's first row in the content.
  size_t begin_plane(const BasisPlane& plane, RowRange rows, float direction);
  void turn(float* values, size_t row);

  const Kernels& kernels_;
  FloatRows floats_;
  BlockShape shape_;
  std::span<const BasisPlane> planes_;
  RowOrigin origin_;
  ByteView base_;
  std::vector<size_t> offsets_;  // of the planes in the content
  // Of the current plane.
  const BasisPlane* plane_ = nullptr;
  PlaneShape stored_;
  bool turned_ = false;
  bool in_order_ = false;
  bool transformed_ = false;
  // What the next two were made for.
  std::vector<uint32_t> angle_turns_;
  std::tuple<size_t, size_t, float> angle_rows_;
  std::vector<float> cosines_;  // by row of the range and place in the period
  std::vector<float> sines_;
  std::vector<float> row_;
  std::vector<float> base_row_;
};

}  // namespace kvtrie
