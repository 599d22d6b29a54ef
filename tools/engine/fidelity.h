#pragma once

#include "format/trie/profile_store.h"
#include "tools/engine/conversation.h"

namespace kvtrie {

// A cache is judged by what the model makes of this many tokens after it.
constexpr uint32_t kFidelityTokens = 256;

// This holds what the model predicts after each token of a continuation.
class Predictions {
 public:
  Predictions(std::vector<float> logits, std::span<const Token> tokens);
  // Appends the tokens to the conversation, and keeps what it predicts.
  Predictions(Conversation& conversation, std::span<const Token> tokens)
      : Predictions(conversation.predict(tokens), tokens) {}

  size_t size() const { return tops_.size(); }
  std::span<const float> log_probabilities(size_t index) const {
    return std::span(values_).subspan(index * vocabulary_, vocabulary_);
  }
  Token top(size_t index) const { return tops_[index]; }
  // Returns the perplexity of all the tokens but the first, which nothing here predicts.
  double perplexity() const { return perplexity_; }

 private:
  size_t vocabulary_;
  std::vector<float> values_;
  std::vector<Token> tops_;
  double perplexity_ = 1;
};

struct Fidelity {
  std::vector<double> divergences;  // KL from the reference after each token, in nats
  double top_agreement = 0;
  double perplexity = 0;
  double reference_perplexity = 0;

  double mean_kl() const;
  double percentile_kl(double share) const;
};

// Returns how far `other` is from `reference`. Both must be of the same tokens.
Fidelity compare(const Predictions& reference, const Predictions& other);

// Brings the conversation to the first `count` tokens of a session, with room for a continuation.
void restore_for_measuring(Conversation& conversation, Archive& archive, Runtime& runtime,
                           const StoredState& stored, uint32_t count, size_t continuation);

// Both pack a file into an archive that is there only to be restored from.
Session pack_scratch(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                     const std::string& name, Rotation rotation,
                     const CodingOptions& options = {.level = 1});
StoredState pack_for_measuring(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                               const std::string& name, Rotation rotation,
                               const CodingOptions& options = {.level = 1});

}  // namespace kvtrie
