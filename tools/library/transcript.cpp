#include "tools/library/transcript.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <utility>

#include "codec/error.h"
#include "tools/formats/llama/media.h"

namespace kvtrie {
namespace {

using Role = Transcript::Role;

// Real texts have four or five bytes a token. Past this bound, which only a hostile archive
// reaches, tokens are cut short.
constexpr size_t kFreeTextBytes = 16 << 20;
constexpr size_t kMostBytesPerToken = 16;
// A marker is at most two tags around a role's name.
constexpr size_t kLongestMarker = 3 * kLongestTag;

constexpr auto kRoleNames = std::to_array<std::pair<std::string_view, Role>>({
    {"user", Role::kUser},
    {"assistant", Role::kAssistant},
    {"model", Role::kAssistant},
    {"chatbot", Role::kAssistant},
    {"system", Role::kSystem},
    {"developer", Role::kSystem},
    {"tool", Role::kTool},
    {"ipython", Role::kTool},
    {"observation", Role::kTool},
});

constexpr auto kBracketMarkers = std::to_array<std::pair<std::string_view, Role>>({
    {"[INST]", Role::kUser},
    {"[/INST]", Role::kAssistant},
    {"[SYSTEM_PROMPT]", Role::kSystem},
    {"[TOOL_RESULTS]", Role::kTool},
});

struct Marker {
  Role role;
  size_t size;
};

bool is_continuation(char byte) { return (byte & 0xc0) == 0x80; }

// Returns the tag that the text begins with, or nothing.
std::string_view tag_at(std::string_view text) {
  if (!text.starts_with('<')) return {};
  const size_t end = text.substr(0, kLongestTag).find_first_of("<> \n", 1);
  return end != std::string_view::npos && text[end] == '>' ? text.substr(0, end + 1) : "";
}

// Most templates write a tag, the role's name, and then a line feed or another tag.
std::optional<Marker> role_after_tag(std::string_view text, size_t tag_size) {
  const size_t start = tag_size + (text.substr(tag_size).starts_with(' ') ? 1 : 0);
  for (const auto& [name, role] : kRoleNames) {
    if (!text.substr(start).starts_with(name)) continue;
    const std::string_view rest = text.substr(start + name.size());
    if (const size_t closing = rest.starts_with('\n') ? 1 : tag_at(rest).size())
      return Marker{.role = role, .size = start + name.size() + closing};
  }
  return std::nullopt;
}

// Others have the name in the tag, as in <|user|>, <|USER_TOKEN|> and <|im_user|>.
std::optional<Marker> role_in_tag(std::string_view tag) {
  std::string word;
  for (const char c : tag) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '/' || std::isalpha(byte) != 0) word += static_cast<char>(std::tolower(byte));
  }
  if (word.starts_with("im")) word.erase(0, 2);
  if (word.ends_with("token")) word.erase(word.rfind("token"));
  for (const auto& [name, role] : kRoleNames) {
    // These two are common elements of XML in prompts.
    if (word == name && tag != "<model>" && tag != "<tool>")
      return Marker{.role = role, .size = tag.size()};
  }
  return std::nullopt;
}

std::optional<Marker> marker_at(std::string_view text) {
  for (const auto& [marker, role] : kBracketMarkers) {
    if (text.starts_with(marker)) return Marker{.role = role, .size = marker.size()};
  }
  const std::string_view tag = tag_at(text);
  if (tag.empty()) return std::nullopt;
  const std::optional<Marker> within = role_in_tag(tag);
  return within ? within : role_after_tag(text, tag.size());
}

// Apart from those of the first models, a template's tags have a bar or an underscore, which the
// tags of HTML do not.
bool is_template_tag(std::string_view tag) {
  const auto has = [&](std::string_view mark) { return tag.find(mark) != std::string_view::npos; };
  return tag.size() <= kLongestTag &&
         (tag == "<s>" || tag == "</s>" || tag == "<bos>" || has("|") || has("_") || has("｜"));
}

std::string_view without_closing(std::string_view text) {
  while (true) {
    text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
    const size_t open = text.rfind('<');
    if (!text.ends_with('>') || open == std::string_view::npos ||
        !is_template_tag(text.substr(open)))
      return text;
    text = text.substr(0, open);
  }
}

}  // namespace

size_t Transcript::read(std::span<const Token> tokens, size_t unchanged) {
  offsets_.resize(unchanged + 1);
  text_.resize(offsets_.back());
  size_t at = text_.size() - std::min(text_.size(), kLongestMarker);
  for (size_t i = unchanged; i < tokens.size(); ++i) {
    if (tokens[i] >= 0) {
      const bool is_bloated = text_.size() > kFreeTextBytes + kMostBytesPerToken * i;
      text_ += vocabulary_.piece(tokens[i]).substr(0, is_bloated ? 1 : std::string_view::npos);
    } else if (tokens[i] < kMediaFiller || i == 0 || tokens[i - 1] >= 0) {
      text_ += "[media]";
    }
    offsets_.push_back(text_.size());
  }

  while (!messages_.empty() && messages_.back().marker >= at) messages_.pop_back();
  const size_t kept = messages_.empty() ? 0 : messages_.size() - 1;
  if (!messages_.empty()) at = std::max(at, messages_.back().begin);
  for (const std::string_view text = text_; at < text.size(); ++at) {
    if (text[at] != '<' && text[at] != '[') continue;
    const std::optional<Marker> marker = marker_at(text.substr(at));
    if (!marker) continue;
    // Some templates give a tool's result the user's role.
    constexpr std::string_view kResult = "<tool_response>";
    const bool is_result = text.substr(at + marker->size).starts_with(kResult);
    messages_.push_back(
        {.role = is_result ? Role::kTool : marker->role, .marker = at, .begin = at + marker->size});
    at += marker->size - 1;
  }
  return kept;
}

std::string_view Transcript::content(size_t message) const {
  const size_t end = message + 1 < messages_.size() ? messages_[message + 1].marker : text_.size();
  return text().substr(0, end).substr(messages_[message].begin);
}

std::string_view Transcript::words(size_t message) const {
  return without_closing(content(message));
}

std::string_view Transcript::lead() const {
  return without_closing(text().substr(0, messages_.empty() ? text_.size() : messages_[0].marker));
}

std::string Transcript::plain_text() const {
  std::string plain(lead());
  for (size_t i = 0; i < messages_.size(); ++i)
    plain += fmt::format(" {}: {}", kRoleWords[static_cast<size_t>(messages_[i].role)], words(i));
  return plain;
}

size_t Transcript::first_user_message() const {
  return static_cast<size_t>(std::ranges::find(messages_, Role::kUser, &Message::role) -
                             messages_.begin());
}

std::string Transcript::describe_place(size_t token) const {
  if (messages_.empty()) return {};
  const std::span begun(messages_.begin(),
                        std::ranges::upper_bound(messages_, offsets_[token], {}, &Message::marker));
  const auto turn = std::ranges::count(begun, Role::kUser, &Message::role);
  if (turn == 0) return "in the system prompt";
  const Role role = begun.back().role;
  return fmt::format("in {} of turn {}",
                     role == Role::kUser        ? "the user's message"
                     : role == Role::kAssistant ? "the reply"
                     : role == Role::kTool      ? "a tool's result"
                                                : "a system message",
                     turn);
}

std::string excerpt(std::string_view text, size_t most_characters) {
  constexpr size_t kLongestCharacter = 4;
  std::string line;
  size_t characters = 0;
  bool has_gap = false;
  for (const char c : text) {
    if (c == ' ' || c == '\n' || c == '\t' || c == '\r') {
      has_gap = !line.empty();
      continue;
    }
    characters += (is_continuation(c) ? 0 : 1) + (has_gap ? 1 : 0);
    if (characters > most_characters || line.size() > kLongestCharacter * most_characters)
      return line + "…";
    if (std::exchange(has_gap, false)) line += ' ';
    line += c;
  }
  return line;
}

std::string_view text_before(std::string_view text, size_t offset, size_t bytes) {
  size_t start = offset - std::min(offset, bytes);
  while (start < offset && is_continuation(text[start])) ++start;
  return text.substr(start, offset - start);
}

}  // namespace kvtrie
