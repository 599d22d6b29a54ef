#include "tools/cli/terminal/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <ctime>

#include "codec/error.h"
#include "tools/formats/text/text_file.h"

namespace kvtrie {
namespace {

bool is_control(std::string_view character) {
  const auto byte = [&](size_t i) { return static_cast<uint8_t>(character[i]); };
  if (character.size() == 1) return byte(0) < 0x20 || byte(0) == 0x7f;
  if (character.size() == 2) return byte(0) == 0xc2 && byte(1) < 0xa0;
  // U+2028 to U+202E, and U+2066 to U+2069: line separators and changes of direction.
  return byte(0) == 0xe2 && ((byte(1) == 0x80 && byte(2) >= 0xa8 && byte(2) <= 0xae) ||
                             (byte(1) == 0x81 && byte(2) >= 0xa6 && byte(2) <= 0xa9));
}

size_t characters_in(std::string_view text) {
  return static_cast<size_t>(
      std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; }));
}

}  // namespace

std::string printable(std::string_view text, bool keep_lines) {
  std::string result;
  while (!text.empty()) {
    const size_t length = utf8_length(text);
    const std::string_view character = text.substr(0, std::max<size_t>(length, 1));
    text.remove_prefix(character.size());
    if ((length != 0 && !is_control(character)) ||
        (keep_lines && (character == "\n" || character == "\t"))) {
      result += character;
    } else {
      for (const char byte : character)
        result += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
    }
  }
  return result;
}

std::string escaped_html(std::string_view text, bool keep_lines) {
  std::string safe;
  for (const char c : printable(text, keep_lines)) {
    const bool is_special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    safe += is_special ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return safe;
}

uint64_t parse_size(const std::string& text, std::string_view flag) {
  double value = -1;
  const char* const end = text.data() + text.size();
  std::string unit;
  for (const char* c = std::from_chars(text.data(), end, value).ptr; c != end; ++c) {
    if (*c != ' ') unit += static_cast<char>(std::tolower(static_cast<uint8_t>(*c)));
  }
  if (const size_t power =
          unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
      power != std::string::npos) {
    unit.erase(0, 1);
    value *= std::pow(unit == "b" ? 1000 : 1024, static_cast<double>(power + 1));
    if (unit == "ib") unit.clear();
  }
  if (!(value >= 0 && value < 0x1p63) || !(unit.empty() || unit == "b")) {
    fail(ErrorKind::kInvalidArgument, "{} takes a size such as 20G or 500MB, not '{}'", flag, text);
  }
  return static_cast<uint64_t>(value);
}

int64_t parse_age(const std::string& text, std::string_view flag) {
  constexpr std::string_view kUnits = "smhdw";
  constexpr std::array<double, kUnits.size()> kSeconds{1, 60, 3600, 86400, 604800};
  double value = -1;
  const char* const end = text.data() + text.size();
  const char* const rest = std::from_chars(text.data(), end, value).ptr;
  const size_t unit = rest + 1 == end ? kUnits.find(*rest) : std::string_view::npos;
  if (unit == std::string_view::npos || !(value >= 0 && value < 1e12)) {
    fail(ErrorKind::kInvalidArgument, "{} takes an age such as 30m, 12h, 7d or 2w, not '{}'", flag,
         text);
  }
  return static_cast<int64_t>(value * kSeconds[unit]);
}

std::string human_time(int64_t unix_s) {
  const std::time_t time = unix_s;
  const std::tm* const local = std::localtime(&time);
  std::array<char, sizeof "2000-01-01 00:00"> text{};
  const bool fits =
      local != nullptr && std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M", local) != 0;
  return fits ? text.data() : "-";
}

std::string human_duration(double seconds) {
  constexpr double kMinute = 60;
  constexpr double kHour = 3600;
  return seconds >= kHour     ? fmt::format("{:.1f} h", seconds / kHour)
         : seconds >= kMinute ? fmt::format("{:.1f} min", seconds / kMinute)
                              : fmt::format("{:.2f} s", seconds);
}

std::string format_table(const std::vector<std::vector<std::string>>& rows,
                         std::initializer_list<size_t> right) {
  constexpr size_t kWidestColumn = 48;  // one long name must not push all the others aside
  std::vector<size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t c = 0; c < row.size(); ++c)
      widths[c] = std::max(widths[c], std::min(characters_in(row[c]), kWidestColumn));
  }
  std::string table;
  for (const std::vector<std::string>& row : rows) {
    for (size_t c = 0; c < row.size(); ++c) {
      const std::string padding(widths[c] - std::min(widths[c], characters_in(row[c])), ' ');
      table += (std::ranges::count(right, c) != 0 ? padding + row[c] : row[c] + padding) + "  ";
    }
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  }
  return table;
}

}  // namespace kvtrie
