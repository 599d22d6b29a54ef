#include "tools/engine/predictions.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

namespace kvtrie {
namespace {

// Tokens less likely than this, in nats, add nothing that a float would hold.
constexpr float kLeastLogProbability = -30;
// A prediction that is not finite counts as this divergence.
constexpr double kHugeDivergence = 100;
// A server sums its probabilities in floats, so the mass of the unlisted tokens is known only
// roughly. This much is added to it, which keeps that error out of the divergence.
constexpr double kLeastUnlistedMass = 1e-3;

// These terms add up to the KL divergence too, and none of them is negative.
double divergence_term(double p, double q) { return p * std::log(p / q) - p + q; }

// The tokens that are not listed count as one. Among themselves they are taken to have moved as
// much as the less likely half of the listed ones.
double divergence_of_lists(const LikeliestTokens& reference, const LikeliestTokens& other) {
  const std::unordered_map<Token, float> others(other.listed.begin(), other.listed.end());
  double sum = 0;
  double p_left = 1;
  double q_left = 1;
  std::vector<double> moves;
  for (size_t rank = 0; const auto& [token, log_p] : reference.listed) {
    if (log_p < kLeastLogProbability) break;
    const auto found = others.find(token);
    const float log_q = std::max(
        found != others.end() ? found->second : std::min(log_p, other.listed.back().second),
        kLeastLogProbability);
    sum += divergence_term(std::exp(log_p), std::exp(log_q));
    p_left -= std::exp(log_p);
    q_left -= std::exp(log_q);
    if (2 * ++rank > reference.listed.size()) moves.push_back(log_p - log_q);
  }
  p_left = std::max(p_left, 0.0);
  const auto count = static_cast<double>(std::max<size_t>(moves.size(), 1));
  const double mean = std::reduce(moves.begin(), moves.end()) / count;
  for (const double move : moves) sum += p_left * (move - mean) * (move - mean) / count / 2;
  return sum +
         divergence_term(p_left + kLeastUnlistedMass, std::max(q_left, 0.0) + kLeastUnlistedMass);
}

}  // namespace

Predictions::Predictions(std::vector<float> logits, std::span<const Token> tokens)
    : vocabulary_(logits.size() / std::max<size_t>(tokens.size(), 1)), values_(std::move(logits)) {
  double loss = 0;
  for (size_t t = 0; t < tokens.size(); ++t) {
    const std::span<float> row = std::span(values_).subspan(t * vocabulary_, vocabulary_);
    tops_.push_back(static_cast<Token>(std::ranges::max_element(row) - row.begin()));
    const float top = row[tops_.back()];
    double total = 0;
    for (const float logit : row)
      total += logit - top < kLeastLogProbability ? 0 : std::exp(logit - top);
    const auto log_total = static_cast<float>(std::log(total));
    for (float& value : row) value = value - top - log_total;
    if (t + 1 < tokens.size()) loss -= row[tokens[t + 1]];
  }
  if (tokens.size() > 1) perplexity_ = std::exp(loss / static_cast<double>(tokens.size() - 1));
}

Predictions::Predictions(std::vector<LikeliestTokens> lists) : lists_(std::move(lists)) {
  double loss = 0;
  for (const LikeliestTokens& list : lists_) {
    tops_.push_back(list.listed.front().first);
    if (&list != &lists_.back()) loss -= list.next_log_probability;
  }
  if (size() > 1) perplexity_ = std::exp(loss / static_cast<double>(size() - 1));
}

double Predictions::divergence(size_t index, const Predictions& other) const {
  if (!lists_.empty()) return divergence_of_lists(lists_[index], other.lists_[index]);
  const std::span<const float> p = log_probabilities(index);
  const std::span<const float> q = other.log_probabilities(index);
  double sum = 0;
  for (size_t i = 0; i < p.size(); ++i)
    sum += p[i] < kLeastLogProbability ? 0 : std::exp(p[i]) * (p[i] - q[i]);
  return sum;
}

double Fidelity::mean_kl() const {
  return std::reduce(divergences.begin(), divergences.end()) /
         static_cast<double>(divergences.size());
}

double Fidelity::percentile_kl(double share) const {
  std::vector<double> sorted = divergences;
  std::ranges::sort(sorted);
  return sorted[static_cast<size_t>(std::lround(share * static_cast<double>(sorted.size() - 1)))];
}

Fidelity compare(const Predictions& reference, const Predictions& other) {
  Fidelity result{.perplexity = other.perplexity(), .reference_perplexity = reference.perplexity()};
  size_t agreed = 0;
  for (size_t t = 0; t < reference.size(); ++t) {
    const double sum = reference.divergence(t, other);
    result.divergences.push_back(std::isfinite(sum) ? std::max(sum, 0.0) : kHugeDivergence);
    agreed += reference.top(t) == other.top(t) ? 1 : 0;
  }
  result.top_agreement = static_cast<double>(agreed) / static_cast<double>(reference.size());
  return result;
}

}  // namespace kvtrie
