#pragma once

#include "tools/engine/engine.h"

namespace kvtrie {

// Returns the tokens of a chat that was read from `path`, as the model's template formats it. Some
// templates pass over a role that they do not know, so this throws if a message is left out.
std::vector<Token> tokenize_chat(const Engine& engine, const Chat& chat,
                                 const std::filesystem::path& path);

}  // namespace kvtrie
