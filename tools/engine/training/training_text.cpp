#include "tools/engine/training/training_text.h"

#include <algorithm>
#include <numeric>

#include "tools/engine/chat_prompt.h"

namespace kvtrie {
namespace {

// Returns the indices in steps of the golden ratio, so that however many of the first are taken,
// they are spread evenly.
std::vector<size_t> spread_order(size_t count) {
  std::vector<size_t> order(count);
  auto step = static_cast<size_t>(0.618 * static_cast<double>(count)) + 1;
  while (count != 0 && std::gcd(step, count) != 1) ++step;
  for (size_t i = 0; i < count; ++i) order[i] = i * step % count;
  return order;
}

}  // namespace

void TrainingText::add(const std::filesystem::path& path, std::string_view text) {
  std::vector<std::vector<Token>> passages;
  if (const std::optional<std::vector<Chat>> chats =
          read_chats(text, path, !engine_.gives_logits())) {
    for (const Chat& chat : *chats) {
      std::vector<Token>& tokens = passages.emplace_back(tokenize_chat(engine_, chat, path));
      tokens.resize(std::min(tokens.size(), context_tokens_));
    }
  } else {
    const std::vector<Token> start = engine_.tokenize("", true);
    for (const Token token : engine_.tokenize(text, false)) {
      if (passages.empty() || passages.back().size() >= context_tokens_) passages.push_back(start);
      passages.back().push_back(token);
    }
  }
  std::vector<std::vector<Token>>& file = files_.emplace_back();
  for (const size_t index : spread_order(passages.size())) {
    if (!passages[index].empty()) file.push_back(std::move(passages[index]));
  }
}

std::vector<std::vector<Token>> TrainingText::choose(size_t most_tokens) const {
  struct Share {
    std::span<const std::vector<Token>> left;
    size_t tokens = 0;
  };
  std::vector<Share> shares;
  for (const auto& file : files_) {
    if (!file.empty()) shares.push_back({.left = file});
  }
  std::vector<std::vector<Token>> chosen;
  while (most_tokens != 0 && !shares.empty()) {
    const auto least = std::ranges::min_element(shares, {}, &Share::tokens);
    std::vector<Token>& passage = chosen.emplace_back(least->left.front());
    passage.resize(std::min(passage.size(), most_tokens));
    most_tokens -= passage.size();
    least->tokens += passage.size();
    least->left = least->left.subspan(1);
    if (least->left.empty()) shares.erase(least);
  }
  return chosen;
}

}  // namespace kvtrie
