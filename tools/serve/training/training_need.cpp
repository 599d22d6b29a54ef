#include "tools/serve/training/training_need.h"

#include <algorithm>

#include "codec/train/basis_plan.h"

namespace kvtrie {
namespace {

using Kind = TrainingNeed::Kind;

constexpr size_t kLeastTokens = 2048;
// Making a session lossy saves at least this part of its rows' raw bytes.
constexpr uint64_t kSavedPart = 2;
// A profile is ample with this many times the tokens that are enough.
constexpr size_t kAmpleTimes = 3;
// The exact rows for a better profile may take this part of the limit.
constexpr uint64_t kCollectedPart = 3;

}  // namespace

TrainingNeed training_need(const TrainingFacts& facts) {
  const size_t enough =
      facts.asked_tokens.value_or(std::max(enough_basis_rows(facts.width), kLeastTokens));
  const size_t ample = std::min(kAmpleTimes * enough, kMostTrainingTokens);
  if (facts.profile_tokens != 0) {
    const size_t wanted = std::min<uint64_t>(
        ample, facts.limit_bytes / kCollectedPart / std::max(facts.row_bytes, facts.token_bytes));
    if (2 * facts.profile_tokens > wanted ||
        facts.lossy_bytes < kRetrainingProfiles * facts.profile_bytes)
      return {};
    return {.kind = facts.tokens >= wanted ? Kind::kTrain : Kind::kWait, .tokens = wanted};
  }
  const uint64_t profile_bytes = most_basis_bytes(facts.width);
  if (profile_bytes > facts.limit_bytes / 2) return {.kind = Kind::kNoRoom};
  const size_t repaying = profile_bytes * kSavedPart / facts.row_bytes + 1;
  // An archive that is filling up will never have many more exact rows than it has now.
  const bool is_filling =
      facts.has_evicted ||
      facts.occupied_bytes > facts.limit_bytes / 4 * (facts.is_lossy_when_full ? 2 : 3);
  const size_t wanted = is_filling ? std::min(enough, kLeastTokens)
                        : facts.is_lossy_when_full && !facts.asked_tokens ? ample
                                                                          : enough;
  const size_t missing = std::max(wanted - std::min(wanted, facts.tokens),
                                  repaying - std::min(repaying, facts.convertible_tokens));
  return {.kind = missing == 0 ? Kind::kTrain : Kind::kWait, .tokens = facts.tokens + missing};
}

}  // namespace kvtrie
