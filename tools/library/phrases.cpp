#include "tools/library/phrases.h"

#include <fmt/format.h>

#include <algorithm>

namespace kvtrie {

std::string human_size(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  auto value = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  return fmt::format("{:.{}f} {}B", value,
                     value < 9.995   ? 2
                     : value < 99.95 ? 1
                                     : 0,
                     "kMGTPE"[unit]);
}

std::string counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string list_names(const std::vector<std::string>& names) {
  constexpr size_t kMostListed = 5;
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kMostListed); ++i)
    text += fmt::format("{}'{}'", i == 0 ? "" : ", ", names[i]);
  return names.size() > kMostListed
             ? fmt::format("{} and {} more", text, names.size() - kMostListed)
             : text;
}

}  // namespace kvtrie
