#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvtrie {

// Returns the text with the capitals of the Latin, Greek and Cyrillic alphabets as small letters,
// and with spaces for tabs and line ends. Every character keeps its size.
std::string folded_text(std::string_view text);

// Finds a phrase as people remember it, whatever its case and however its words are spaced.
class TextSearch {
 public:
  explicit TextSearch(std::string_view phrase);

  // Returns the end of the first match that may reach beyond `searched`, or else SIZE_MAX.
  size_t end_of_match(std::string_view text, size_t searched) const;

 private:
  std::vector<std::string> words_;  // The first and the last are empty if a space stands there.
  size_t longest_match_ = 0;
};

}  // namespace kvtrie
