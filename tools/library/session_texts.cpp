#include "tools/library/session_texts.h"

namespace kvtrie {

std::optional<Transcript> SessionTexts::read(const std::string& name, size_t first, size_t count) {
  const std::optional<SessionEntry> entry = archive_.find_session(name);
  if (!entry) return std::nullopt;
  const Session session = archive_.read_session(*entry);
  const bool has_tokens = session.info.tokens && session.info.has_tokens_in_trie();
  const Vocabulary* const vocabulary =
      has_tokens ? vocabularies_.of(session.info.identity) : nullptr;
  if (vocabulary == nullptr) return std::nullopt;
  std::span<const Token> tokens = cache_.read(session);
  tokens = tokens.subspan(std::min(first, tokens.size()));
  Transcript transcript(*vocabulary);
  transcript.read(tokens.first(std::min(count, tokens.size())));
  return transcript;
}

std::string SessionTexts::quote(const Miss& miss) {
  constexpr size_t kQuotedTokens = 12;
  constexpr size_t kMostCharacters = 200;
  const size_t before = std::min<size_t>(miss.position, kQuotedTokens);
  std::string quotation;
  survives_damage([&] {
    const std::optional<Transcript> lead = read(miss.session, miss.position - before, before);
    const std::optional<Transcript> rest = read(miss.session, miss.position, kQuotedTokens);
    if (lead && rest)
      quotation = excerpt(fmt::format("{}▶{}", lead->text(), rest->text()), kMostCharacters);
  });
  return quotation;
}

}  // namespace kvtrie
