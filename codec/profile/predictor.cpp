#include "codec/profile/predictor.h"

#include <numeric>

#include "codec/profile/stored_parts.h"

namespace kvtrie {

void write_plane_predictor(const PlanePredictor& plane, ByteWriter& out) {
  write_frame(plane.frame, out);
  for (const ByteView array : {bytes_of(plane.means), bytes_of(plane.feature_scales),
                               bytes_of(plane.sum_scales), bytes_of(plane.levels)}) {
    out.bytes(array);
  }
  for (const uint32_t depth : plane.depths) out.varint(depth);
  write_weights(plane.weights, Packing::kMatches, out);
}

void run_serially(size_t count, const std::function<void(size_t)>& job) {
  for (size_t i = 0; i < count; ++i) job(i);
}

Predictor read_predictor(ByteView bytes, std::span<const uint32_t> widths, const RunJobs& run) {
  ByteReader in(bytes, "a profile");
  Predictor predictor;
  uint32_t tiles_before = 0;
  size_t weights = 0;
  std::vector<std::pair<ByteView, size_t>> stored;
  for (const uint32_t width : widths) {
    if (width == 0 || width > kMaxPredictedWidth) in.corrupt("a width is out of range");
    PlanePredictor& plane = predictor.emplace_back();
    plane.frame = read_frame(in, width);
    for (auto* const factors : {&plane.means, &plane.feature_scales, &plane.sum_scales})
      read_factors(in, width, *factors);
    read_array(in, width, plane.levels);
    plane.depths.resize(width / kTile);
    for (uint32_t& depth : plane.depths)
      depth = in.bounded(std::min(tiles_before++, kMaxDepthTiles), "depth");
    const size_t count = kTileWeights * std::reduce(plane.depths.begin(), plane.depths.end());
    weights += count;
    if (weights > kMaxPredictorWeights) in.corrupt("it has too many weights");
    stored.emplace_back(skip_weights(in), count);
  }
  in.finish();
  run(stored.size(),
      [&](size_t p) { read_weights(stored[p].first, stored[p].second, predictor[p].weights); });
  return predictor;
}

}  // namespace kvtrie
