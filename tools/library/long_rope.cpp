#include "tools/library/long_rope.h"

namespace kvtrie {

RopeFactors recorded_factors(const SessionInfo& info) {
  const auto label = info.labels.find(kRopeFactorsLabel);
  if (label == info.labels.end()) return RopeFactors::kUnknown;
  if (label->second == "long") return RopeFactors::kLong;
  return label->second == "short" ? RopeFactors::kShort : RopeFactors::kUnknown;
}

void record_factors(RopeFactors factors, SessionInfo& info) {
  if (factors != RopeFactors::kUnknown)
    info.labels[kRopeFactorsLabel] = factors == RopeFactors::kLong ? "long" : "short";
}

// This follows llama_model::get_rope_factors, where `rope_freqs` comes before both sets.
LongRope LongRope::of(const GgufModel& model) {
  if (!model.tensors.contains("rope_factors_long.weight") ||
      model.tensors.contains("rope_freqs.weight"))
    return {};
  return {.original_tokens = static_cast<uint32_t>(model.number(
              "rope.scaling.original_context_length", model.number("context_length")))};
}

RopeFactors LongRope::factors_for(uint32_t context_tokens) const {
  if (original_tokens == 0) return RopeFactors::kUnknown;
  return context_tokens > original_tokens ? RopeFactors::kLong : RopeFactors::kShort;
}

RopeFactors LongRope::factors_of(const SessionInfo& info) const {
  const RopeFactors recorded = recorded_factors(info);
  const bool outgrew_short = info.origin == Origin::kImported &&
                             factors_for(info.tokens.value_or(0)) == RopeFactors::kLong;
  return recorded == RopeFactors::kUnknown && outgrew_short ? RopeFactors::kLong : recorded;
}

}  // namespace kvtrie
