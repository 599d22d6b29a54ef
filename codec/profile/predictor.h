#pragma once

// profile/ codes exact blocks with a **predictor**, which is a linear model that was trained for
// one language model. It predicts a token's values from that token's earlier planes and channels.
// What it misses is the value's **surprise**, part of which is predicted in turn from the surprises
// of two earlier rows. The terms are those of the spec's "Profiled blocks":
//
//   frame    what the engine did to a plane: RoPE, and perhaps a Hadamard transform;
//   natural  a value with both of those undone;
//   place    a channel, counted in the frame's order, in which RoPE's pairs are adjacent;
//   tile     16 places;
//   strip    the places that are decoded together: a tile, or a period of a transformed plane;
//   slot     a row, counted in the order of coding. A batch is four slots;
//   feature  a natural value, centred, scaled and rounded to 16 bits, as an input of the predictor.
//
// strip_frame.h converts between stored and natural values, layer_history.h runs the predictor,
// with the products of feature_ring.h, and surprise_model.h holds what a block adds to it.
// profiled_encoder.h and profiled_decoder.h join them.
//
// The products are in integers, so all CPUs agree. A plane's prediction needs the planes before it,
// so a segment's blocks are coded and decoded in order.

#include <functional>
#include <vector>

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"
#include "codec/kernels/strip.h"

namespace kvtrie {

// These come from the spec's "Limits".
constexpr uint32_t kMaxPredictedWidth = 8192;
constexpr uint32_t kMaxPeriod = 1024;
constexpr uint32_t kMaxDepthTiles = 256;
constexpr size_t kMaxPredictorWeights = size_t{1} << 28;

// A frame is what the engine did to a plane's values before it stored them. It repeats every
// `period()` channels, which are usually a head's.
struct Frame {
  std::vector<uint16_t> order;  // the stored channel at each place; RoPE pairs adjacent places
  // RoPE rotates each pair by this much for each position, in 2^-32 of a circle.
  std::vector<uint32_t> turns;
  uint32_t hadamard = 1;  // the size of the transform of a rotated, quantised cache

  size_t period() const { return order.size(); }
  bool operator==(const Frame&) const = default;
};

// Predicts each tile of a plane from the tiles before it, in this plane and earlier ones.
struct PlanePredictor {
  Frame frame;
  // These have an entry for each place.
  std::vector<float> means;
  std::vector<float> feature_scales;
  std::vector<float> sum_scales;
  std::vector<int8_t> levels;  // of what the prediction leaves
  // A tile's depth is how many of the tiles before it are its inputs.
  std::vector<uint32_t> depths;
  AlignedVector<int16_t> weights;  // by tile, input tile from the earliest, and weight_index
  // A predictor that is loaded as bytes has these in place of `weights`, in all its planes.
  AlignedVector<int8_t> byte_weights;
  std::vector<int32_t> weight_totals;  // by place

  bool has_bytes() const { return !weight_totals.empty(); }
  size_t weight_count() const;
  size_t width() const { return means.size(); }
  bool operator==(const PlanePredictor&) const = default;
};

// A predictor has a part for each plane of a section (spec, "Predictors").
using Predictor = std::vector<PlanePredictor>;

// Calls a job with each index below a count, on whatever threads it has. `run_serially` uses only
// the caller's.
using RunJobs = std::function<void(size_t, const std::function<void(size_t)>&)>;
void run_serially(size_t count, const std::function<void(size_t)>& job);

// A predictor is stored as its planes, one after another.
void write_plane_predictor(const PlanePredictor& plane, ByteWriter& out);
// Parses a predictor for planes of these `widths`. `bytes` are untrusted: malformed ones throw.
// If `prefers_bytes`, it is loaded as bytes where it was fitted for that, which changes no guess.
Predictor read_predictor(ByteView bytes, std::span<const uint32_t> widths,
                         const RunJobs& run = run_serially, bool prefers_bytes = false);

}  // namespace kvtrie
