#pragma once

#include "tools/engine/training/calibration.h"
#include "tools/engine/training/probed_model.h"

namespace kvtrie {

// An excerpt is a context for a probe or a trial, which is the first `cut` tokens of a passage, and
// the tokens that follow it.
struct Excerpt {
  std::shared_ptr<const Passage> passage;
  uint32_t cut = 0;

  std::span<const Token> context() const { return std::span(passage->tokens).first(cut); }
  // Returns up to `count` of the following tokens. There are at least a quarter of
  // kLeastPassageTokens.
  std::span<const Token> following(size_t count) const;
  Bytes state(ProbedModel& model) const { return model.state_after(*passage, cut); }
};

// Cuts excerpts from all over some passages. If too few of those are long enough, or differ early
// enough, the own tokens of the others are joined.
class Excerpts {
 public:
  // Throws if the passages, or the model's context, have fewer than kLeastPassageTokens, or too few
  // for its window.
  Excerpts(std::span<const Passage> passages, ProbedModel& model);

  // Returns excerpt number `index`, with a context of about `tokens`. Successive ones are from
  // other passages while those last, and are then cut at other places.
  Excerpt cut(size_t index, uint32_t tokens) const;
  // Returns trials with contexts as long as a usual session's, from excerpt number `first` on.
  std::vector<Trial> trials(size_t first, size_t count) const;

 private:
  ProbedModel& model_;
  std::vector<std::shared_ptr<const Passage>> passages_;
  uint32_t most_tokens_;
};

}  // namespace kvtrie
