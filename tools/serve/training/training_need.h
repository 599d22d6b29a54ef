#pragma once

// This decides when the proxy trains the lossy codec. A profile takes room too, so it is trained
// only once the sessions would repay it, and again only once a better one would.

#include <cstddef>
#include <cstdint>
#include <optional>

namespace kvtrie {

struct TrainingFacts {
  size_t width = 0;  // This is the number of values that a token has in the rows that can be lossy.
  uint64_t row_bytes = 0;
  uint64_t token_bytes = 0;  // This counts a token's share of windows and recurrent states too.
  size_t tokens = 0;         // This many different tokens have exact rows,
  size_t convertible_tokens = 0;  // and the rows of this many of them may become lossy.
  uint64_t occupied_bytes = 0;
  uint64_t limit_bytes = UINT64_MAX;
  bool has_evicted = false;
  bool is_lossy_when_full = false;
  std::optional<size_t> asked_tokens;  // The user wants training to begin at this many.

  // These describe the profile that there is already, if there is one.
  size_t profile_tokens = 0;
  uint64_t profile_bytes = 0;
  uint64_t lossy_bytes = 0;
};

struct TrainingNeed {
  enum class Kind : uint8_t {
    kNone,    // The profile is good enough.
    kNoRoom,  // The limit is too small for a profile to pay.
    kWait,    // There are to be `tokens` first.
    kTrain,
  };

  Kind kind = Kind::kNone;
  size_t tokens = 0;
};

// No profile is trained on more tokens than this.
constexpr size_t kMostTrainingTokens = 49152;
// A better profile repays itself once the lossy rows take this many times its size (docs/lossy.md).
constexpr uint64_t kRetrainingProfiles = 10;

TrainingNeed training_need(const TrainingFacts& facts);

}  // namespace kvtrie
