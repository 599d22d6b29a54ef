#pragma once

#include "tools/engine/engine.h"

namespace kvtrie {

// Returns the tokens of a chat that was read from `path`, as the model's template formats it. Some
// templates pass over a role that they do not know, so this throws if a message is left out.
std::vector<Token> tokenize_chat(const Engine& engine, const Chat& chat,
                                 const std::filesystem::path& path);

// Returns the tokens with which every chat begins that has this system prompt.
std::vector<Token> tokenize_system_prompt(const Engine& engine, const std::string& text,
                                          const std::filesystem::path& path);

}  // namespace kvtrie
