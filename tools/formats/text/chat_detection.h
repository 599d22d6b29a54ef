#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

namespace kvtrie {

// A chat has its list of messages under one of these keys: OpenAI's, ShareGPT's or LMSYS's.
constexpr std::array<std::string_view, 3> kMessageListKeys{"messages", "conversations",
                                                           "conversation"};

// Returns the role that a server knows this speaker by, or nothing if no chat format has the name.
std::optional<std::string_view> role_of_speaker(std::string_view speaker);

// Returns whether the text begins with JSON that has a message where a chat would. The JSON may
// break off after that message, so that a damaged file of chats does not pass for a plain text.
bool begins_with_chat(std::string_view text);

}  // namespace kvtrie
