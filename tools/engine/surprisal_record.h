#pragma once

#include "format/records/session.h"

namespace kvtrie {

// Records the surprisals of a sequence's tokens, from the logits that an engine gives on the way.
class SurprisalRecord {
 public:
  // `known` has the surprisals of the first tokens. Unless it is empty, `set_next_logits` must
  // follow.
  explicit SurprisalRecord(Surprisals known = {}) : surprisals_(std::move(known)) {}

  // Takes the logits after the last token so far, which predict the next.
  void set_next_logits(std::span<const float> logits);
  // Records the next tokens, given a row of logits after each.
  void add(std::span<const Token> tokens, std::span<const float> logits);

  // Returns whether the record ends after just `tokens` tokens, and can go on from there.
  bool reaches(size_t tokens) const {
    return surprisals_.size() == tokens && (tokens == 0 || !weights_.empty());
  }
  const Surprisals& surprisals() const { return surprisals_; }

 private:
  Surprisals surprisals_;
  std::vector<float> weights_;  // of the next token
  float total_ = 0;
  // What rounding left over goes to the next token, so that sums stay true.
  double owed_ = 0;
};

}  // namespace kvtrie
