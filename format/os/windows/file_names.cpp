#include "format/os/file_names.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ranges>
#include <string>

#include "format/os/internal.h"

namespace kvtrie {
namespace {

// Microsoft's "Naming Files, Paths, and Namespaces" lists these. An extension changes nothing.
bool is_device(std::string_view part) {
  std::string stem(part.substr(0, part.find('.')));
  stem.erase(stem.find_last_not_of(' ') + 1);
  for (char& c : stem) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  constexpr auto kNames =
      std::to_array<std::string_view>({"CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"});
  if (std::ranges::find(kNames, stem) != kNames.end()) return true;
  if (!stem.starts_with("COM") && !stem.starts_with("LPT")) return false;
  const std::string number = stem.substr(3);
  return (number.size() == 1 && number[0] >= '0' && number[0] <= '9') || number == "\u00b9" ||
         number == "\u00b2" || number == "\u00b3";
}

}  // namespace

std::string own_name(const std::string& /*program*/) {
  return own_binary().replace_extension().string();
}

bool is_literal_path(std::string_view name) {
  if (name.find_first_of(R"(<>:"\|?*)") != std::string_view::npos ||
      std::ranges::any_of(name, [](unsigned char c) { return c < ' '; }))
    return false;
  return std::ranges::none_of(std::views::split(name, '/'), [](auto range) {
    const std::string_view part(range.begin(), range.end());
    return part.ends_with('.') || part.ends_with(' ') || is_device(part);
  });
}

}  // namespace kvtrie
