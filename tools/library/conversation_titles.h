#pragma once

#include "tools/library/transcript.h"

namespace kvtrie {

// Returns the start of the user's first message, or else of the text.
std::string opening_title(const Transcript& transcript);

// Many conversations begin with the same long document, or an agent's instructions. If the token
// lies well within the user's first message, this returns a title from there on, and else nothing.
std::string title_from(const Transcript& transcript, size_t token);

}  // namespace kvtrie
