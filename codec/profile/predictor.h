#pragma once

#include <functional>
#include <vector>

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"
#include "codec/kernels/matrix.h"

namespace kvtrie {

// Spec, "Limits".
constexpr uint32_t kMaxPredictedWidth = 8192;
constexpr uint32_t kMaxPeriod = 1024;
constexpr uint32_t kMaxDepthTiles = 256;
constexpr size_t kMaxPredictorWeights = size_t{1} << 28;

// What the engine did to a plane's values before it stored them. It repeats every so many
// channels, which are usually a head's.
struct Frame {
  std::vector<uint16_t> order;  // the stored channel at each place; RoPE pairs adjacent places
  std::vector<uint32_t> turns;  // how far each pair turns with a position, in 2^-32 of a circle
  uint32_t hadamard = 1;        // the size of the transform of a rotated, quantised cache

  size_t period() const { return order.size(); }
  bool operator==(const Frame&) const = default;
};

// Predicts each tile of a plane from the tiles before it, in this plane and earlier ones.
struct PlanePredictor {
  Frame frame;
  // By place.
  std::vector<float> means;
  std::vector<float> feature_scales;
  std::vector<float> sum_scales;
  std::vector<int8_t> levels;  // of what the prediction leaves
  // By tile: how many of the tiles before it are its inputs.
  std::vector<uint32_t> depths;
  AlignedVector<int16_t> weights;  // by tile, input tile from the earliest, and weight_index

  size_t width() const { return means.size(); }
  bool operator==(const PlanePredictor&) const = default;
};

// One for each plane of a section (spec, "Predictors").
using Predictor = std::vector<PlanePredictor>;

// Runs so many jobs, on whatever threads it has.
using RunJobs = std::function<void(size_t, const std::function<void(size_t)>&)>;
void in_turn(size_t count, const std::function<void(size_t)>& job);

// A predictor is stored as its planes, one after another.
void write_plane_predictor(const PlanePredictor& plane, ByteWriter& out);
// `bytes` are untrusted.
Predictor read_predictor(ByteView bytes, std::span<const uint32_t> widths,
                         const RunJobs& run = in_turn);

}  // namespace kvtrie
