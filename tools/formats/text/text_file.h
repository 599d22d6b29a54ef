#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "codec/bytes.h"

namespace kvtrie {

// The length of the UTF-8 character at the start of `text`, or 0 if there is none.
size_t utf8_length(std::string_view text);

// Throws, naming `source`, unless the text is UTF-8.
void check_utf8(std::string_view text, std::string_view source);

// Text as editors save it, in UTF-8 or UTF-16 and with any line ends, as UTF-8 with line feeds.
std::string clean_text(ByteView bytes, std::string_view source);

// Also reads pipes, and standard input as "-".
std::string read_text_file(const std::filesystem::path& path);

struct ChatMessage {
  std::string role;
  std::string content;
};

struct Chat {
  size_t line = 0;
  std::string name;  // empty if the line gives none
  std::vector<ChatMessage> messages;
};

// By its extension.
bool is_chat_file(const std::filesystem::path& path);

// One object on each line: {"name": ..., "messages": [{"role": ..., "content": ...}]}.
std::vector<Chat> parse_chats(std::string_view text, std::string_view source);

}  // namespace kvtrie
