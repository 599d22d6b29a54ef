// What the lossy codec's settings make of an engine's noise floor, and of a server's lists of
// tokens.

#include <algorithm>

#include <random>
#include "format/records/profile.h"
#include "tests/support/checks.h"
#include "tools/engine/predictions.h"

namespace kvtrie::test {
namespace {

TEST_CASE("a quality counts from the floor, where a calibration has one") {
  const std::vector<Calibration> plain{{.step_level = -8, .kl = 0.002F},
                                       {.step_level = 4, .kl = 0.01F}};
  const std::vector<Calibration> floored{{.step_level = kFloorStepLevel, .kl = 0.0035F},
                                         {.step_level = -8, .kl = 0.0055F},
                                         {.step_level = 4, .kl = 0.0135F}};
  CHECK(floor_of(plain) == 0);
  CHECK(floor_of(floored) == 0.0035F);
  CHECK(step_level_for(floored, 0.002) == -8);
  for (const double excess : {0.0001, 0.002, 0.005, 0.01, 0.3})
    CHECK(step_level_for(floored, excess) == step_level_for(plain, excess));
}

TEST_CASE("the likeliest tokens give about the divergence of the whole vocabulary") {
  constexpr size_t kVocabulary = 5000;
  constexpr size_t kListed = 128;
  const std::vector<Token> tokens(50);
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> logits(tokens.size() * kVocabulary);
  std::ranges::generate(logits, [&] { return 2.5F * normal(random); });
  const auto lists_of = [&](const Predictions& whole) {
    std::vector<LikeliestTokens> lists(whole.size());
    for (size_t t = 0; t < lists.size(); ++t) {
      for (Token token = 0; const float value : whole.log_probabilities(t))
        lists[t].listed.emplace_back(token++, value);
      std::ranges::sort(lists[t].listed, std::greater(), &std::pair<Token, float>::second);
      lists[t].listed.resize(kListed);
    }
    return Predictions(lists);
  };
  const Predictions reference(logits, tokens);
  CHECK(compare(lists_of(reference), lists_of(reference)).mean_kl() == 0);
  for (const float noise : {0.01F, 0.1F, 0.4F}) {
    std::vector<float> moved = logits;
    for (float& logit : moved) logit += noise * normal(random);
    const Predictions other(moved, tokens);
    const double share = compare(lists_of(reference), lists_of(other)).mean_kl() /
                         compare(reference, other).mean_kl();
    CHECK((share > 0.8 && share < 1.1));
  }
}

}  // namespace
}  // namespace kvtrie::test
