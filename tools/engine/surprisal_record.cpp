#include "tools/engine/surprisal_record.h"

#include <algorithm>
#include <cmath>

#include "codec/kernels/targets.h"

namespace kvtrie {

void SurprisalRecord::set_next_logits(std::span<const float> logits) {
  weights_.assign(logits.begin(), logits.end());
  weights_.resize(panels_for(logits.size()) * kPanel);
  total_ = default_kernels().forward.exponentiate(weights_.data(), logits.size()).sum;
}

void SurprisalRecord::add(std::span<const Token> tokens, std::span<const float> logits) {
  const size_t vocabulary = logits.size() / tokens.size();
  for (size_t t = 0; t < tokens.size(); ++t) {
    if (!surprisals_.empty()) owed_ += kSurprisalsInBit * std::log2(total_ / weights_[tokens[t]]);
    owed_ -= surprisals_.emplace_back(std::clamp(std::lround(owed_), 0L, long{UINT8_MAX}));
    set_next_logits(logits.subspan(t * vocabulary, vocabulary));
  }
}

}  // namespace kvtrie
