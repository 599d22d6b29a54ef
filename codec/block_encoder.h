#pragma once

#include <vector>

#include "codec/block_shape.h"
#include "codec/entropy/side_streams.h"
#include "codec/predict/forecaster.h"
#include "codec/predict/plane_fitter.h"

namespace kvtrie {

// The `exact` codec (spec, "Blocks"). An encoder keeps its working memory from block to block, and
// serves one thread.
class BlockEncoder {
 public:
  explicit BlockEncoder(const Kernels& kernels = default_kernels()) : kernels_(&kernels) {}

  // The result is valid until the next call.
  ByteView encode(const BlockShape& shape, ByteView content);

 private:
  void encode_plain(const BlockShape& shape, ByteView content);
  void encode_predicted(const BlockShape& shape, ByteView content);
  std::span<const PlaneValues> load_planes(const BlockShape& shape, ByteView content);
  void write_streams(const BlockShape& shape, ByteView content, const Distances& distances);

  const Kernels* kernels_;
  std::vector<PlaneValues> planes_;
  std::vector<PlaneModel> models_;
  PlaneFitter fitter_;
  Forecaster forecaster_;
  StreamWriter streams_;
  Scratch<uint16_t> words_;
  Bytes plain_;
  Bytes predicted_;
};

}  // namespace kvtrie
