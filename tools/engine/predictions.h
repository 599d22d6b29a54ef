#pragma once

#include <span>
#include <vector>

#include "codec/model/weights.h"

namespace kvtrie {

// A cache is judged by what the model makes of this many tokens after it.
constexpr uint32_t kFidelityTokens = 256;

// This is what a server tells of the distribution after one token.
struct LikeliestTokens {
  // These are tokens with their log-probabilities, the likeliest first.
  std::vector<std::pair<Token, float>> listed;
  float next_log_probability = 0;  // This is of the token that truly follows.
};

// This holds what the model predicts after the tokens of a continuation: either over the whole
// vocabulary, or only for the likeliest tokens.
class Predictions {
 public:
  // These take a row of logits after each of the tokens, or a list after some of them.
  Predictions(std::vector<float> logits, std::span<const Token> tokens);
  explicit Predictions(std::vector<LikeliestTokens> lists);

  size_t size() const { return tops_.size(); }
  // This needs the whole vocabulary.
  std::span<const float> log_probabilities(size_t index) const {
    return std::span(values_).subspan(index * vocabulary_, vocabulary_);
  }
  Token top(size_t index) const { return tops_[index]; }
  // Returns the perplexity of all the tokens but the first, which nothing here predicts.
  double perplexity() const { return perplexity_; }
  // Returns the KL divergence of `other`, which must be of the same form, from this prediction.
  double divergence(size_t index, const Predictions& other) const;

 private:
  size_t vocabulary_ = 0;
  std::vector<float> values_;
  std::vector<LikeliestTokens> lists_;
  std::vector<Token> tops_;
  double perplexity_ = 1;
};

struct Fidelity {
  std::vector<double> divergences;  // KL from the reference after each token, in nats
  double top_agreement = 0;
  double perplexity = 0;
  double reference_perplexity = 0;
  // This is the engine's noise floor, if that was measured: the mean divergence that it shows for a
  // change in the last bits of the reference.
  double floor_kl = 0;

  double mean_kl() const;
  double percentile_kl(double share) const;
};

// Returns how far `other` is from `reference`. Both must be of the same tokens.
Fidelity compare(const Predictions& reference, const Predictions& other);

}  // namespace kvtrie
