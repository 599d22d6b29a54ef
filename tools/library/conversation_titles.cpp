#include "tools/library/conversation_titles.h"

#include "tools/library/transcript.h"

namespace kvtrie {
namespace {

constexpr size_t kTitleCharacters = 60;
// A title that begins further on goes back by up to this much, to the start of a line or a word.
constexpr size_t kLeadBytes = 30;
constexpr size_t kLongestHtmlName = 6;  // Those that people type, such as <b> and <strong>, stay.
constexpr std::string_view kSpace = " \t\r\n";

// Agents put whole elements of their own, such as reminders, before what the user has typed.
std::string_view without_preamble(std::string_view text) {
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
    const size_t name_end = text.substr(0, kLongestTag).find('>');
    if (!text.starts_with('<') || name_end == std::string_view::npos ||
        name_end <= kLongestHtmlName + 1)
      return text;
    const std::string closing = "</" + std::string(text.substr(1, name_end));
    const size_t end = text.find(closing);
    if (end == std::string_view::npos || end + closing.size() == text.size()) return text;
    text.remove_prefix(end + closing.size());
  }
}

std::string_view opening_of(const Transcript& transcript) {
  const size_t messages = transcript.messages().size();
  if (messages == 0) {
    constexpr std::string_view kStart = "<s>";
    const std::string_view text = transcript.text();
    return text.substr(text.starts_with(kStart) ? kStart.size() : 0);
  }
  const size_t first = transcript.first_user_message();
  return without_preamble(transcript.words(first < messages ? first : 0));
}

}  // namespace

std::string opening_title(const Transcript& transcript) {
  return excerpt(opening_of(transcript), kTitleCharacters);
}

std::string title_from(const Transcript& transcript, size_t token) {
  const std::string_view opening = opening_of(transcript);
  const auto start = static_cast<size_t>(opening.data() - transcript.text().data());
  const size_t offset = transcript.offset_of(token);
  if (offset <= start + kTitleCharacters || offset >= start + opening.size()) return {};
  const std::string_view lead = text_before(opening, offset - start, kLeadBytes);
  const size_t line = lead.rfind('\n');
  const size_t skipped = line != std::string_view::npos ? line + 1 : lead.find(' ') + 1;
  return "…" + excerpt(opening.substr(offset - start - lead.size() + skipped), kTitleCharacters);
}

}  // namespace kvtrie
