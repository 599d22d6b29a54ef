#include "codec/profile/feature_ring.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <random>

#include "tests/support/echoes.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kTiles = 12;
constexpr uint32_t kWidth = kTiles * kTile;
constexpr size_t kPlanes = 3;

// Its weights fit in bytes, and its tiles have all kinds of depth.
Predictor small_predictor(std::mt19937_64& random) {
  Predictor predictor = echo_predictor(kPlanes, kWidth, frame_of(kTile, Turning::kNone));
  for (uint32_t before = 0; PlanePredictor& plane : predictor) {
    std::ranges::fill(plane.means, 0);
    std::ranges::fill(plane.feature_scales, 1);
    for (uint32_t& depth : plane.depths)
      depth = static_cast<uint32_t>(random() % (std::min(before++, 17U) + 1));
    plane.weights.resize(plane.weight_count());
    for (int16_t& weight : plane.weights)
      weight = static_cast<int16_t>(static_cast<int>(random() % 256) - 128);
  }
  return predictor;
}

Predictor loaded_as_bytes(const Predictor& predictor) {
  return read_predictor(stored_form(predictor), std::vector(kPlanes, kWidth), run_serially, true);
}

TEST_CASE("words and bytes give the sums that the format defines, on every target") {
  std::mt19937_64 random(1);
  const size_t rows = GENERATE(1U, 13U);
  const size_t strip_tiles = GENERATE(1U, 2U, 3U, 6U, 12U);
  const Predictor words = small_predictor(random);
  const Predictor bytes = loaded_as_bytes(words);
  REQUIRE(bytes.front().has_bytes());
  for (const Kernels& kernels : all_kernels()) {
    for (const Predictor* const predictor : {&words, &bytes}) {
      INFO(kernels.target << (predictor == &bytes ? ", bytes" : ", words") << ", strips of "
                          << strip_tiles);
      FeatureRing ring;
      ring.begin_segment(*predictor, rows, kernels);
      std::vector<std::vector<float>> features(kPlanes * kTiles, std::vector<float>(rows * kTile));
      const auto remember = [&](size_t tile) {
        // One in eight is too large for a byte.
        for (float& value : features[tile])
          value =
              static_cast<float>(static_cast<int16_t>(random() | 1) >> (random() % 8 == 0 ? 0 : 8));
        ring.remember(tile % kTiles, features[tile].data(), {.slots = rows, .width = kTile});
      };
      const int16_t* weights = nullptr;
      for (size_t tile = 0; tile < features.size(); ++tile) {
        if (tile % kTiles == 0) {
          ring.begin_plane((*predictor)[tile / kTiles], tile, strip_tiles);
          weights = words[tile / kTiles].weights.data();
        }
        const size_t depth = words[tile / kTiles].depths[tile % kTiles];
        const int32_t* const sums = ring.sums_of(tile % kTiles);
        for (size_t i = 0; i < rows * kTile; ++i) {
          int32_t sum = 0;
          for (size_t input = 0; input < depth * kTile; ++input) {
            const float feature =
                features[tile - depth + input / kTile][i / kTile * kTile + input % kTile];
            sum += static_cast<int32_t>(feature) * weights[weight_index(input, i % kTile)];
          }
          if (sums[i / kTile * kRowSums + i % kTile] != sum)
            FAIL("tile " << tile << ", value " << i);
        }
        weights += depth * kTileWeights;
        // A tile's guess stands in for it until its strip is decoded.
        if ((tile + 1) % strip_tiles != 0) {
          remember(tile);
        } else {
          for (size_t decoded = tile + 1 - strip_tiles; decoded <= tile; ++decoded)
            remember(decoded);
        }
      }
    }
  }
}

TEST_CASE("a predictor is loaded as words if one weight is large, or its features are") {
  std::mt19937_64 random(1);
  Predictor predictor = small_predictor(random);
  if (GENERATE(false, true)) {
    predictor.back().weights.back() = 128;
  } else {
    std::ranges::fill(predictor.front().feature_scales, 2048);
  }
  CHECK((loaded_as_bytes(predictor) == predictor));
}

}  // namespace
}  // namespace kvtrie::test
