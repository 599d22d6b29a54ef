#include "tools/serve/training/training_need.h"

#include <functional>
#include "tests/support/checks.h"

namespace kvtrie::test {
namespace {

using Kind = TrainingNeed::Kind;

constexpr TrainingFacts kSmallModel{
    .width = 11520, .row_bytes = 23040, .tokens = 20000, .convertible_tokens = 20000};

Kind need_with(const std::function<void(TrainingFacts&)>& change) {
  TrainingFacts facts = kSmallModel;
  change(facts);
  return training_need(facts).kind;
}

TEST_CASE("a first profile is trained once there are enough rows, and they would repay it") {
  CHECK(need_with([](TrainingFacts&) {}) == Kind::kTrain);
  CHECK(need_with([](TrainingFacts& facts) { facts.tokens = facts.convertible_tokens = 9000; }) ==
        Kind::kWait);
  CHECK(need_with([](TrainingFacts& facts) { facts.convertible_tokens = 1000; }) == Kind::kWait);
  CHECK(need_with([](TrainingFacts& facts) { facts.limit_bytes = 50'000'000; }) == Kind::kNoRoom);
  CHECK(need_with([](TrainingFacts& facts) { facts.is_lossy_when_full = true; }) == Kind::kWait);
  // An archive that is full will never have more.
  CHECK(need_with([](TrainingFacts& facts) {
          facts.tokens = facts.convertible_tokens = 9000;
          facts.occupied_bytes = facts.limit_bytes = 170'000'000;
        }) == Kind::kTrain);
}

TEST_CASE("a better profile is trained only if it has many more rows, and would repay itself") {
  TrainingFacts facts = kSmallModel;
  facts.profile_tokens = 16384;
  facts.profile_bytes = 40'000'000;
  facts.lossy_bytes = 9 * facts.profile_bytes;
  CHECK(training_need(facts).kind == Kind::kNone);
  facts.lossy_bytes *= 2;
  CHECK(training_need(facts).kind == Kind::kWait);
  facts.tokens = training_need(facts).tokens;
  CHECK(training_need(facts).kind == Kind::kTrain);
  facts.limit_bytes = 1'000'000'000;
  CHECK(training_need(facts).kind == Kind::kNone);
  facts.limit_bytes = UINT64_MAX;
  facts.profile_tokens = facts.tokens;
  CHECK(training_need(facts).kind == Kind::kNone);
}

}  // namespace
}  // namespace kvtrie::test
