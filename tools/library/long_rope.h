#pragma once

#include "format/records/session.h"
#include "tools/formats/gguf/gguf_model.h"

namespace kvtrie {

// A LongRoPE model has two sets of RoPE factors, and llama.cpp chooses between them by the size of
// the context that it opens. Keys that were computed with one set are wrong under the other, so the
// set belongs to what a cache was computed by. It is kept in a label, and not in the model's
// settings, since the same model and the same profiles serve both.
enum class RopeFactors : uint8_t { kUnknown, kShort, kLong };

constexpr const char* kRopeFactorsLabel = "rope-factors";

RopeFactors recorded_factors(const SessionInfo& info);
// Recording kUnknown changes nothing.
void record_factors(RopeFactors factors, SessionInfo& info);

// The rule by which one model's factors are chosen.
struct LongRope {
  // The short factors serve contexts up to this size. It is 0 if the model has only one set.
  uint32_t original_tokens = 0;

  static LongRope of(const GgufModel& model);
  explicit operator bool() const { return original_tokens != 0; }
  // Returns kUnknown if the model has only one set.
  RopeFactors factors_for(uint32_t context_tokens) const;
  // Returns the factors that the session records. Failing that, a file that is longer than the
  // original context can only have had the long ones.
  RopeFactors factors_of(const SessionInfo& info) const;
};

}  // namespace kvtrie
