#include "tools/engine/training/excerpts.h"

#include <algorithm>

namespace kvtrie {
namespace {

constexpr uint32_t kTrialTokens = 4096;
constexpr size_t kFewestPassages = 4;
// Up to five copies of a state are in memory at a time, so each is kept to this size.
constexpr uint64_t kMostStateBytes = uint64_t{400} << 20;
// A context reaches this far past what its passage shares with another, so that the two differ.
constexpr uint32_t kLeastOwnTokens = 384;

}  // namespace

std::span<const Token> Excerpt::following(size_t count) const {
  return std::span(passage->tokens).subspan(cut, std::min(count, passage->tokens.size() - cut));
}

Excerpts::Excerpts(std::span<const Passage> passages, ProbedModel& model)
    : model_(model), most_tokens_(model.context_tokens()) {
  const size_t shortest =
      std::max<size_t>(kLeastPassageTokens, model.least_context_tokens() + kFidelityTokens);
  if (const Section* const section = lossy_section(passages)) {
    most_tokens_ = std::min<uint64_t>(
        most_tokens_, std::max<uint64_t>(kMostStateBytes / section->row_bytes(), shortest));
  }
  size_t longest = 0;
  for (const Passage& passage : passages) longest = std::max(longest, passage.tokens.size());
  // Refinement covers most of a short session, so long ones are what is calibrated for.
  const size_t least = std::max(shortest, std::min<size_t>(longest, kTrialTokens) / 3);
  Passage joined;
  for (const Passage& passage : passages) {
    const bool reaches_own_tokens =
        passage.first == 0 || passage.first + kLeastOwnTokens + kFidelityTokens <= most_tokens_;
    if (passage.tokens.size() >= least && reaches_own_tokens) {
      passages_.push_back(std::make_shared<const Passage>(passage));
    } else {
      joined.tokens.insert(joined.tokens.end(),
                           passage.tokens.begin() + (joined.tokens.empty() ? 0 : passage.first),
                           passage.tokens.end());
    }
  }
  for (std::span<const Token> left = joined.tokens;
       passages_.size() < kFewestPassages && left.size() >= shortest;) {
    const std::span<const Token> some = left.first(std::min(left.size(), 2 * shortest));
    Passage part{.tokens = {some.begin(), some.end()}};
    part.tokens.front() = joined.tokens.front();  // A text's first token is the sink.
    passages_.push_back(std::make_shared<const Passage>(std::move(part)));
    left = left.subspan(some.size());
  }
  if (passages_.empty() || most_tokens_ < shortest) {
    fail(ErrorKind::kUnsupported, "no text or chat fills a context of {} tokens", shortest);
  }
}

Excerpt Excerpts::cut(size_t index, uint32_t tokens) const {
  const std::shared_ptr<const Passage>& passage = passages_[index % passages_.size()];
  const auto size = static_cast<uint32_t>(std::min<size_t>(passage->tokens.size(), most_tokens_));
  const uint32_t next = std::min(kFidelityTokens, size / 4);
  const uint32_t latest = std::min(std::max(tokens, passage->first + kLeastOwnTokens), size - next);
  // A passage that is used again is cut earlier, by up to a quarter.
  const auto use = static_cast<uint32_t>(index / passages_.size());
  return {.passage = passage,
          .cut = std::max(latest - use * next % (latest / 4), model_.least_context_tokens())};
}

std::vector<Trial> Excerpts::trials(size_t first, size_t count) const {
  std::vector<Trial> trials;
  for (size_t index = first; index < first + count; ++index) {
    const Excerpt excerpt = cut(index, kTrialTokens - kFidelityTokens);
    trials.push_back(
        {.state = [excerpt, &model = model_] { return excerpt.state(model); },
         .next = excerpt.following(std::min(kFidelityTokens, most_tokens_ - excerpt.cut))});
  }
  return trials;
}

}  // namespace kvtrie
