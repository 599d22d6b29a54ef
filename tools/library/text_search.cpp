#include "tools/library/text_search.h"

#include <algorithm>
#include <array>
#include <cstdint>

namespace kvtrie {
namespace {

// Two words of a match are at most this many spaces apart.
constexpr size_t kWidestGap = 64;

// From `first` to `last`, every `step`-th code point is a capital, whose small letter lies
// `distance` further on.
struct Capitals {
  uint32_t first;
  uint32_t last;
  uint32_t step;
  uint32_t distance;
};
constexpr std::array<Capitals, 11> kCapitals{{{0xc0, 0xd6, 1, 0x20},
                                              {0xd8, 0xde, 1, 0x20},
                                              {0x100, 0x12e, 2, 1},
                                              {0x132, 0x136, 2, 1},
                                              {0x139, 0x147, 2, 1},
                                              {0x14a, 0x176, 2, 1},
                                              {0x179, 0x17d, 2, 1},
                                              {0x391, 0x3ab, 1, 0x20},
                                              {0x400, 0x40f, 1, 0x50},
                                              {0x410, 0x42f, 1, 0x20},
                                              {0x490, 0x4be, 2, 1}}};

uint32_t small_letter(uint32_t point) {
  for (const Capitals& range : kCapitals) {
    if (point >= range.first && point <= range.last && (point - range.first) % range.step == 0)
      return point + range.distance;
  }
  return point;
}

}  // namespace

std::string folded_text(std::string_view text) {
  std::string result(text);
  for (size_t i = 0; i < result.size(); ++i) {
    char& c = result[i];
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
    if (c == '\n' || c == '\r' || c == '\t') c = ' ';
    // All those other capitals take two bytes of UTF-8.
    if ((c & 0xe0) != 0xc0 || (result[i + 1] & 0xc0) != 0x80) continue;
    const uint32_t point =
        small_letter(static_cast<uint32_t>((c & 0x1f) << 6 | (result[i + 1] & 0x3f)));
    c = static_cast<char>(0xc0 | point >> 6);
    result[++i] = static_cast<char>(0x80 | (point & 0x3f));
  }
  return result;
}

TextSearch::TextSearch(std::string_view phrase) : words_(1) {
  for (const char c : folded_text(phrase)) {
    if (c != ' ') words_.back() += c;
    if (c == ' ' && (words_.size() == 1 || !words_.back().empty())) words_.emplace_back();
  }
  longest_match_ = phrase.size() + kWidestGap * (words_.size() - 1);
}

size_t TextSearch::end_of_match(std::string_view text, size_t searched) const {
  const size_t start = searched - std::min(searched, longest_match_);
  const std::string folded = folded_text(text.substr(start));
  for (size_t at = 0; (at = folded.find(words_.front(), at)) != std::string::npos; ++at) {
    std::string_view rest = std::string_view(folded).substr(at + words_.front().size());
    const auto follows = [&](const std::string& word) {
      const size_t gap =
          std::min({rest.substr(0, kWidestGap).find_first_not_of(' '), rest.size(), kWidestGap});
      if (gap == 0 || !rest.substr(gap).starts_with(word)) return false;
      rest.remove_prefix(word.empty() ? 1 : gap + word.size());
      return true;
    };
    if (std::all_of(words_.begin() + 1, words_.end(), follows)) return text.size() - rest.size();
  }
  return SIZE_MAX;
}

}  // namespace kvtrie
