#include "tools/engine/training/quotes.h"

#include <algorithm>
#include <array>
#include <random>

namespace kvtrie {
namespace {

constexpr size_t kQuoteTokens = 12;
constexpr size_t kQuoteCandidates = 8;
// A quote is recognised by this many tokens.
constexpr size_t kCueTokens = 3;

// Draws a few quotes, and returns the one with the most numbers, which no model could guess.
std::span<const Token> draw_quote(const TrainedModel& model, std::span<const Token> text,
                                  std::mt19937& random) {
  std::array<std::span<const Token>, kQuoteCandidates> quotes;
  for (std::span<const Token>& quote : quotes)
    quote = text.subspan(random() % (text.size() - kQuoteTokens), kQuoteTokens);
  return std::ranges::max(quotes, {}, [&](std::span<const Token> quote) {
    return std::ranges::count_if(quote.subspan(kCueTokens),
                                 [&](Token token) { return model.has_digit(token); });
  });
}

}  // namespace

std::vector<Token> draw_quotes(const TrainedModel& model, std::span<const Token> text, size_t count,
                               uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<Token> quotes;
  while (quotes.size() < count)
    std::ranges::copy(draw_quote(model, text, random), std::back_inserter(quotes));
  quotes.resize(count);
  return quotes;
}

}  // namespace kvtrie
