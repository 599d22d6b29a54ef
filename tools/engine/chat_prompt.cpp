#include "tools/engine/chat_prompt.h"

#include "codec/error.h"

namespace kvtrie {
namespace {

// Templates may trim a message, as C's isspace does.
std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

}  // namespace

std::vector<Token> tokenize_chat(const Engine& engine, const Chat& chat,
                                 const std::filesystem::path& path) {
  const std::string prompt = engine.format_chat(chat);
  // What the template makes of such a request is just what a client would get.
  if (!chat.request.empty()) return engine.tokenize(prompt, true);
  size_t at = 0;
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    const std::string_view content = trimmed(chat.messages[i].content);
    // Messages nearly always keep their order, but a template may move the system's.
    if (const size_t found = prompt.find(content, at); found != std::string::npos) {
      at = found + content.size();
    } else if (prompt.find(content) == std::string::npos) {
      fail(ErrorKind::kUnsupported,
           "{}: the model's template leaves out some or all of message {}, whose \"role\" is "
           "\"{:.40}\"; remove it, or give the prompt as a server formats it",
           describe_line(path, chat.line), i + 1, chat.messages[i].role);
    }
  }
  return engine.tokenize(prompt, true);
}

std::vector<Token> tokenize_system_prompt(const Engine& engine, const std::string& text,
                                          const std::filesystem::path& path) {
  const auto tokens_with = [&](const char* question) {
    return tokenize_chat(
        engine,
        {.messages = {{.role = "system", .content = text}, {.role = "user", .content = question}}},
        path);
  };
  std::vector<Token> tokens = tokens_with("A");
  tokens.erase(std::ranges::mismatch(tokens, tokens_with("?")).in1, tokens.end());
  // The last token may join with the start of a question.
  if (!tokens.empty()) tokens.pop_back();
  return tokens;
}

}  // namespace kvtrie
