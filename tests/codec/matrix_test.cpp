#include "codec/kernels/matrix.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <random>

#include "codec/kernels/targets.h"

namespace kvtrie::test {
namespace {

// A gang's features and their weights, made of what the two functions give.
template <class Feature, class Weight>
struct Factors {
  static constexpr size_t kSkippedTiles = 2;

  Factors(size_t tiles, size_t outputs, const auto& feature, const auto& weight)
      : features(kGangRows * (kSkippedTiles + tiles) * kTile),
        weights(outputs * tiles * kTileWeights) {
    for (Feature& each : features) each = static_cast<Feature>(feature());
    for (Weight& each : weights) each = static_cast<Weight>(weight());
    for (size_t r = 0; r < rows.size(); ++r)
      rows[r] = &features[r % kGangRows * features.size() / kGangRows];
    product = {
        .rows = rows.data(), .first_tile = kSkippedTiles, .tiles = tiles, .outputs = outputs};
    for (size_t i = 0; i < outputs; ++i) product.weights[i] = &weights[i * tiles * kTileWeights];
  }

  std::span<const Feature> row(size_t r) const {
    return {rows[r] + kSkippedTiles * kTile, product.tiles * kTile};
  }

  // Returns finish(row's exact sum for an output, the output) in the places of the product's sums,
  // and 7 elsewhere.
  std::vector<int32_t> expected(int bias, const auto& finish) const {
    std::vector<int32_t> sums(kGangRows * kRowSums, 7);
    for (size_t r = 0; r < kGangRows; ++r) {
      for (size_t output = 0; output < product.outputs * kTile; ++output) {
        int64_t sum = 0;
        for (size_t input = 0; input < row(r).size(); ++input) {
          const size_t index = weight_index<4 / sizeof(Weight)>(input, output % kTile);
          sum += int64_t{row(r)[input]} * (product.weights[output / kTile][index] - bias);
        }
        sums[r * kRowSums + output] = static_cast<int32_t>(finish(sum, output));
      }
    }
    return sums;
  }

  std::vector<Feature> features;
  std::vector<Weight> weights;
  std::array<const Feature*, 2 * kGangRows> rows{};
  Product<Feature, Weight> product{};
};

TEST_CASE("the product of words wraps alike on every target") {
  std::mt19937_64 random(1);
  const Factors<int16_t, int16_t> factors(
      GENERATE(1U, 3U, 32U), GENERATE(1U, 2U, 3U, 4U), [&] { return random() | 1; },
      [&] { return random(); });
  const auto expected = factors.expected(0, [](int64_t sum, size_t) { return sum + 7; });
  for (const Kernels& kernels : all_kernels()) {
    INFO(kernels.target);
    std::vector<int32_t> sums(expected.size(), 7);
    kernels.matrix.add_words(factors.product, sums.data());
    CHECK((sums == expected));
  }
}

TEST_CASE("the product of bytes does not saturate on any target, even at the bounds") {
  std::mt19937_64 random(1);
  const int sign = GENERATE(-1, 0, 1);  // or random ones
  const Factors<int8_t, uint8_t> factors(
      GENERATE(1U, 5U, 256U), GENERATE(1U, 2U, 3U, 4U),
      [&] {
        return sign != 0 ? sign * kLargestByteFeature : static_cast<int>(random() % 127) - 63;
      },
      [&] { return sign != 0 ? 255 : 1 + random() % 255; });
  std::array<int32_t, kRowSums> multipliers{};
  for (int32_t& multiplier : multipliers) multiplier = static_cast<int32_t>(1 + random() % 259);
  std::array<int32_t, kGangRows> totals{};
  for (size_t r = 0; r < kGangRows; ++r) {
    for (const int8_t feature : factors.row(r)) totals[r] += feature;
  }
  const auto expected = factors.expected(
      kWeightBias, [&](int64_t sum, size_t output) { return sum * multipliers[output]; });
  for (const Kernels& kernels : all_kernels()) {
    INFO(kernels.target);
    std::vector<int32_t> sums(expected.size(), 7);
    kernels.matrix.multiply_bytes(factors.product, totals.data(), multipliers.data(), sums.data());
    CHECK((sums == expected));
  }
}

TEST_CASE("a weight that is rounded to a byte is within half its multiplier, on every target") {
  constexpr size_t kTiles = 3;
  std::mt19937_64 random(1);
  std::vector<int16_t> weights(kTiles * kTileWeights);
  for (size_t input = 0; input < kTiles * kTile; ++input) {
    // Output 0 has only zeros, and each later one has weights of one bit more.
    for (size_t output = 1; output < kTile; ++output)
      weights[weight_index(input, output)] =
          static_cast<int16_t>(static_cast<int16_t>(random()) >> (15 - output));
  }
  weights[weight_index(5, 15)] = INT16_MIN;
  for (const Kernels& kernels : all_kernels()) {
    INFO(kernels.target);
    std::vector<uint8_t> bytes(weights.size());
    std::array<int32_t, kTile> multipliers{};
    kernels.transform.round_weights(weights.data(), kTiles, bytes.data(), multipliers.data());
    CHECK((multipliers[0] == 1 && multipliers[6] == 1 && multipliers[15] == 259));
    for (size_t i = 0; i < weights.size(); ++i) {
      const int32_t multiplier = multipliers[i % kTile];
      const int32_t rounded =
          (bytes[weight_index<4>(i / kTile, i % kTile)] - kWeightBias) * multiplier;
      if (2 * std::abs(rounded - weights[weight_index(i / kTile, i % kTile)]) > multiplier)
        FAIL("weight " << i);
    }
  }
}

}  // namespace
}  // namespace kvtrie::test
