#include "codec/train/sign_design.h"

#include <random>
#include "tests/support/checks.h"

namespace kvtrie::test {
namespace {

TEST_CASE("a sign design finds the effects of many parts from few runs, in spite of noise") {
  constexpr size_t kParts = 120;
  constexpr size_t kLength = 6000;
  const SignDesign design(kParts, 1);
  REQUIRE(design.runs() < kParts / 4);
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  const auto size_of = [](size_t part) { return static_cast<float>(part % 3); };
  std::vector<float> effects(kParts * kLength);
  for (size_t i = 0; i < effects.size(); ++i) effects[i] = size_of(i / kLength) * normal(random);
  std::vector<float> responses;
  for (size_t run = 0; run < design.runs(); ++run) {
    const std::vector<bool> adds = design.signs(run);
    for (size_t i = 0; i < kLength; ++i) {
      float response = static_cast<float>(i % 100) + 8 * normal(random);
      for (size_t part = 0; part < kParts; ++part)
        response += (adds[part] ? 1.0F : -1.0F) * effects[part * kLength + i];
      responses.push_back(response);
    }
  }
  const std::vector<double> found = design.effects(responses, *kvtrie_linear_algebra(1));
  for (size_t part = 0; part < kParts; ++part)
    CHECK(std::abs(found[part] / kLength - size_of(part) * size_of(part)) < 0.9);
}

}  // namespace
}  // namespace kvtrie::test
