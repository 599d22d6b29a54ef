#pragma once

#include <span>

#include "tools/formats/text/vocabulary.h"

namespace kvtrie {

// No tag of a chat template, such as <|im_start|>, has more bytes.
constexpr size_t kLongestTag = 32;

// A transcript is the text of a list of tokens, with the places at which its messages begin. No
// chat template is at hand, so those are found by the markers that the usual templates write, such
// as `<|im_start|>user`, `<|user|>` and `[INST]`. A text with none of those has no messages.
class Transcript {
 public:
  enum class Role : uint8_t { kSystem, kUser, kAssistant, kTool };

  static constexpr std::array kRoleWords{"system", "user", "assistant", "tool"};

  // A message's marker lies from the offset `marker` up to `begin`, and its content follows.
  struct Message {
    Role role = Role::kUser;
    size_t marker = 0;
    size_t begin = 0;
  };

  explicit Transcript(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  // Makes this the text of the tokens, of which the first `unchanged` are as at the last call. That
  // takes time only with the others. Returns how many first messages have kept their content.
  size_t read(std::span<const Token> tokens, size_t unchanged = 0);

  std::string_view text() const { return text_; }
  // Returns where the token's text begins. The number of tokens gives the text's end.
  size_t offset_of(size_t token) const { return offsets_[token]; }

  std::span<const Message> messages() const { return messages_; }
  // Returns all that lies between the message's marker and the next.
  std::string_view content(size_t message) const;
  // Returns that without the tags with which a template closes a message.
  std::string_view words(size_t message) const;
  // Returns the text before the first message, without such tags.
  std::string_view lead() const;
  // Returns the whole text with a mark such as "user:" in place of the template's tags.
  std::string plain_text() const;
  // Returns the index of the user's first message, or else the number of messages.
  size_t first_user_message() const;

  // Returns a phrase such as "in the system prompt", or nothing if the text has no messages.
  std::string describe_place(size_t token) const;

 private:
  const Vocabulary& vocabulary_;
  std::string text_;
  std::vector<size_t> offsets_{0};
  std::vector<Message> messages_;
};

// Returns the start of the text on one line, in whole characters, with "…" if there is more.
std::string excerpt(std::string_view text, size_t most_characters);

// Returns the text from about `bytes` before the offset up to that, in whole characters.
std::string_view text_before(std::string_view text, size_t offset, size_t bytes);

}  // namespace kvtrie
