#include "tools/engine/server/disguise.h"

#include <algorithm>
#include <array>
#include <random>

namespace kvtrie {
namespace {

// These follow the first token. They are in any vocabulary, and spell nothing.
constexpr std::array<Token, 7> kMark{29, 3, 23, 5, 19, 7, 17};

}  // namespace

std::vector<Token> disguised_tokens(size_t count, uint32_t vocabulary) {
  // A vocabulary's last token is padding, or else the rarest.
  std::vector<Token> tokens{static_cast<Token>(vocabulary - 1)};
  std::ranges::copy(kMark, std::back_inserter(tokens));
  std::mt19937 random(std::random_device{}());
  while (tokens.size() < count) tokens.push_back(static_cast<Token>(random() % vocabulary));
  tokens.resize(count);
  return tokens;
}

bool is_disguised(std::span<const Token> tokens) {
  return tokens.size() > kMark.size() && std::ranges::equal(tokens.subspan(1, kMark.size()), kMark);
}

}  // namespace kvtrie
