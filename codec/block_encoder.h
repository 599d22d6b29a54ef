#pragma once

#include <vector>

#include "codec/block_aids.h"
#include "codec/block_shape.h"
#include "codec/entropy/side_streams.h"
#include "codec/predict/forecaster.h"
#include "codec/predict/near_copy.h"
#include "codec/predict/plane_fitter.h"
#include "codec/profile/profiled_encoder.h"

namespace kvtrie {

enum class Effort : uint8_t {
  kFastest,  // nothing is predicted, unless there is an aid
  kUsual,
};

// The `exact` codec (spec, "Blocks"). An encoder keeps its working memory from block to block, and
// serves one thread.
class BlockEncoder {
 public:
  explicit BlockEncoder(const Kernels& kernels = default_kernels()) : kernels_(&kernels) {}

  // An aid is used only if that is smaller. The result is valid until the next call.
  ByteView encode(const BlockShape& shape, ByteView content, const BlockAids& aids = {},
                  Effort effort = Effort::kUsual);

 private:
  void encode_plain(BlockMethod method, Packing packing);
  void encode_predicted();
  void encode_profiled(LayerHistory& history);
  void encode_near_copy(ByteView base);

  std::span<const PlaneValues> load_planes(ByteView content, std::vector<PlaneValues>& planes);
  RangeEncoder begin_range_code();
  // Calls write(its number) for each predictable plane, and spreads the others.
  template <class Write>
  void write_planes(const Write& write);
  // Of the rows that are no copies.
  void write_leftovers(const PlaneValues& plane, std::span<const int8_t> row_levels,
                       const PlaneValues* base);
  // Keeps the block that has just been coded, if it is the smallest so far.
  void finish(BlockMethod method, const RangeEncoder* coder, Packing packing = Packing::kMatches);

  const Kernels* kernels_;
  BlockShape shape_;
  ByteView content_;
  std::span<const PlaneValues> planes_;  // the predictable ones
  std::vector<PlaneValues> plane_store_;
  std::vector<PlaneValues> base_store_;
  std::vector<PlaneModel> models_;
  PlaneFitter fitter_;
  Forecaster forecaster_;
  NearCopyForecaster near_forecaster_;
  ProfiledEncoder profiled_;
  StreamWriter streams_;
  Scratch<uint16_t> word_store_;
  const uint16_t* words_ = nullptr;
  Scratch<float> sizes_;
  Bytes candidate_;
  Bytes best_;
};

}  // namespace kvtrie
