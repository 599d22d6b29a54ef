#pragma once

#include "codec/block_shape.h"
#include "codec/entropy/side_streams.h"
#include "codec/predict/forecaster.h"

namespace kvtrie {

// Decodes blocks (spec, "Blocks"). A decoder keeps its working memory from block to block, and
// serves one thread.
class BlockDecoder {
 public:
  explicit BlockDecoder(const Kernels& kernels = default_kernels()) : kernels_(&kernels) {}

  // Fills `content`, which has the shape's size. `coded` is untrusted: a malformed block throws.
  void decode(const BlockShape& shape, ByteView coded, ByteSpan content);

 private:
  void decode_plane(PlaneShape shape, size_t rows, RangeDecoder& coder, ByteSpan plane);

  const Kernels* kernels_;
  StreamReader streams_;
  Distances distances_;
  PlaneModel model_;
  PlaneValues values_;
  Forecaster forecaster_;
};

}  // namespace kvtrie
