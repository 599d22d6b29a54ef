#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tools/library/phrases.h"

namespace kvtrie {

// Returns the text with control characters, reordering marks and broken UTF-8 as escapes, so that a
// name or a model's output cannot drive the terminal. `keep_lines` spares line feeds and tabs.
std::string printable(std::string_view text, bool keep_lines = false);

// Returns that as the content of an HTML element or attribute.
std::string escaped_html(std::string_view text, bool keep_lines = false);

// Parses "20G", "1.5GiB", "500 MB" or a number of bytes. A bare K, M, G or T is a power of 1024.
uint64_t parse_size(const std::string& text, std::string_view flag);

// Parses a number with one of the units s, m, h, d and w, such as "7d", and returns its seconds.
int64_t parse_age(const std::string& text, std::string_view flag);

// These write a moment as the local date and time, and a duration as in "2.5 min".
std::string human_time(int64_t unix_s);
std::string human_duration(double seconds);

// Returns the rows in aligned columns, of which those in `right` are aligned to the right. Cells
// are printed as they are.
std::string format_table(const std::vector<std::vector<std::string>>& rows,
                         std::initializer_list<size_t> right);

}  // namespace kvtrie
