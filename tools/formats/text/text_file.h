#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "codec/bytes.h"

namespace kvtrie {

// Returns the length of the UTF-8 character at the start of `text`, or 0 if there is none.
size_t utf8_length(std::string_view text);

// Throws, naming `source`, unless the text is UTF-8.
void check_utf8(std::string_view text, std::string_view source);

// Takes text as editors save it, in UTF-8 or UTF-16 and with any line ends, and returns it as UTF-8
// with line feeds.
std::string clean_text(ByteView bytes, std::string_view source);

// Returns the clean text of a file or a pipe, or of standard input if the path is "-".
std::string read_text_file(const std::filesystem::path& path);

}  // namespace kvtrie
