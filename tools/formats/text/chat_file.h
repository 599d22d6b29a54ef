#pragma once

// This file reads chats from JSON, in the forms in which people save them:
//
//   a chat     {"messages": [...]}, ShareGPT's {"conversations": [...]}, or a bare list of messages
//   a file     one chat, an array of chats, a chat on each line, or a message on each line
//
// The linked engine formats a chat from its messages' roles and texts alone. A chat that has
// anything else which a server would put in the prompt, such as tools, is refused, unless a server
// is to format it: a cache of the rest would match no request. Keys that never reach a prompt, such
// as an id or a temperature, are passed over.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kvtrie {

struct ChatMessage {
  std::string role;
  std::string content;
};

struct Chat {
  size_t line = 0;  // where it begins in the file
  // This tells it from the file's other chats. It is the line if each has a line to itself, and
  // else counts from 1. It is 0 if the chat is the whole file, unless that is named as JSON Lines.
  size_t number = 0;
  std::string name;  // It is empty if the file gives none.
  std::vector<ChatMessage> messages;
  bool opens_reply = false;  // The prompt ends with the start of the assistant's turn.
  // This is the chat's own JSON, if it has more than roles and texts, which only a server can
  // format.
  std::string request;
};

// Returns the chats in a file's text, or nothing if it is a plain text. A file that is named .jsonl
// or .ndjson must hold chats, and any other holds them if it begins with one. `path` is "-" for
// standard input. Throws, naming the line, if a chat is malformed or cannot be formatted whole.
std::optional<std::vector<Chat>> read_chats(std::string_view text,
                                            const std::filesystem::path& path,
                                            bool for_server = false);

// Returns how a message names this line of the file.
std::string describe_line(const std::filesystem::path& path, size_t line);

}  // namespace kvtrie
