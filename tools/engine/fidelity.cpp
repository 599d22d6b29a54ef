#include "tools/engine/fidelity.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "format/session/session_writer.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

// Tokens less likely than this, in nats, add nothing that a float would hold.
constexpr float kLeastLogProbability = -30;
// A prediction that is not finite counts as this divergence.
constexpr double kHugeDivergence = 100;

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
    const std::span<const float> p = reference.log_probabilities(t);
    const std::span<const float> q = other.log_probabilities(t);
    double sum = 0;
    for (size_t i = 0; i < p.size(); ++i)
      sum += p[i] < kLeastLogProbability ? 0 : std::exp(p[i]) * (p[i] - q[i]);
    result.divergences.push_back(std::isfinite(sum) ? std::max(sum, 0.0) : kHugeDivergence);
    agreed += reference.top(t) == other.top(t) ? 1 : 0;
  }
  result.top_agreement = static_cast<double>(agreed) / static_cast<double>(reference.size());
  return result;
}

void restore_for_measuring(Conversation& conversation, Archive& archive, Runtime& runtime,
                           const StoredState& stored, uint32_t count, size_t continuation) {
  SessionReader reader(archive, runtime);
  conversation.start(static_cast<uint32_t>(count + continuation), &stored);
  conversation.restore(reader, stored, count);
}

Session pack_scratch(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                     const std::string& name, Rotation rotation, const CodingOptions& options) {
  Import import = import_file(file);
  import.info.name = name;
  if (import.info.identity.rotation == Rotation::kUnknown) import.info.identity.rotation = rotation;
  scratch.transact([&] {
    SessionWriter writer(scratch, runtime, options);
    import.pack(file, writer, true);
  });
  return scratch.read_session(scratch.require_session(name));
}

StoredState pack_for_measuring(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                               const std::string& name, Rotation rotation,
                               const CodingOptions& options) {
  SessionReader reader(scratch, runtime);
  return StoredState::read(reader, pack_scratch(scratch, runtime, file, name, rotation, options));
}

}  // namespace kvtrie
