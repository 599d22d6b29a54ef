#include "codec/profile/predictor.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "codec/half.h"
#include "codec/profile/stored_parts.h"

namespace kvtrie {
namespace {

// In a predictor for bytes, a usual surprise would make a feature below this. In one for words it
// makes hundreds, so nearly every feature would have an excess.
constexpr float kLargestSurpriseFeature = 48;

bool has_small_features(const Predictor& predictor) {
  return std::ranges::all_of(predictor, [](const PlanePredictor& plane) {
    float sum = 0;
    for (size_t place = 0; place < plane.width(); ++place)
      sum += std::fabs(plane.feature_scales[place]) * power_of_two(plane.levels[place] >> 2);
    return sum <= kLargestSurpriseFeature * static_cast<float>(plane.width());
  });
}

// Returns false if a weight is too large.
bool read_byte_weights(ByteView stored, PlanePredictor& plane) {
  const WeightBytes parts = read_weight_bytes(stored, plane.weight_count());
  uint8_t any_high = 0;
  for (const uint8_t high : parts.highs) any_high |= high;
  if (any_high != 0) return false;
  plane.byte_weights.resize(parts.lows.size());
  plane.weight_totals.resize(plane.width());
  constexpr size_t kPairs = 2 * kTile;  // This many weights belong to two inputs.
  const uint8_t* __restrict from = parts.lows.data();
  auto* __restrict to = reinterpret_cast<uint8_t*>(plane.byte_weights.data());
  for (size_t tile = 0; tile < plane.depths.size(); ++tile) {
    // With 128 added to each weight, the sums of a tile of inputs fit in 16 bits.
    for (size_t input = 0; input < plane.depths[tile]; ++input) {
      std::array<uint16_t, kTile> sums{};
      for (size_t four = 0; four < kTile / 4; ++four, from += 2 * kPairs, to += 2 * kPairs) {
#pragma GCC unroll 2
        for (size_t i = 0; i < kTile; ++i) {
          const auto first = load<uint16_t>(from + 2 * i);
          const auto second = load<uint16_t>(from + kPairs + 2 * i);
          store(first, to + 4 * i);
          store(second, to + 4 * i + 2);
          const auto sum_of = [](uint16_t pair) {
            return ((pair ^ 0x80) & 0xff) + ((pair ^ 0x8000) >> 8);
          };
          sums[i] = static_cast<uint16_t>(sums[i] + sum_of(first) + sum_of(second));
        }
      }
      for (size_t i = 0; i < kTile; ++i)
        plane.weight_totals[tile * kTile + i] += sums[i] - 128 * int32_t{kTile};
    }
  }
  return true;
}

}  // namespace

size_t PlanePredictor::weight_count() const {
  return kTileWeights * std::reduce(depths.begin(), depths.end());
}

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

Predictor read_predictor(ByteView bytes, std::span<const uint32_t> widths, const RunJobs& run,
                         bool prefers_bytes) {
  ByteReader in(bytes, "a profile");
  Predictor predictor;
  uint32_t tiles_before = 0;
  size_t weights = 0;
  std::vector<ByteView> stored;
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
    weights += plane.weight_count();
    if (weights > kMaxPredictorWeights) in.corrupt("it has too many weights");
    stored.push_back(skip_weights(in));
  }
  in.finish();
  std::atomic<bool> fits_bytes = prefers_bytes && has_small_features(predictor);
  run(stored.size(), [&](size_t p) {
    if (fits_bytes && !read_byte_weights(stored[p], predictor[p])) fits_bytes = false;
  });
  if (fits_bytes) return predictor;
  run(stored.size(), [&](size_t p) {
    PlanePredictor& plane = predictor[p];
    plane.byte_weights = AlignedVector<int8_t>();
    plane.weight_totals.clear();
    read_weights(stored[p], plane.weight_count(), plane.weights);
  });
  return predictor;
}

}  // namespace kvtrie
