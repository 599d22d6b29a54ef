#include "tools/formats/text/token_list.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <ranges>
#include <regex>

#include "format/records/limits.h"
#include "tools/formats/tensors/tensor_file.h"
#include "tools/formats/text/text_file.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kLongestNpyHeader = 1024;

[[noreturn]] void refuse(std::string_view source, std::string_view why) {
  fail(ErrorKind::kInvalidArgument, "{} {}", source, why);
}

Token token_of(int64_t id, std::string_view source) {
  if (id < 0 || id > INT32_MAX) refuse(source, fmt::format("has {}, which is no token id", id));
  return static_cast<Token>(id);
}

// Its header is only matched, and an array of objects is never unpickled.
std::vector<Token> parse_npy(const Source& file, std::string_view source) {
  Bytes start(std::min<uint64_t>(kLongestNpyHeader, file.size()));
  file.read(0, start);
  const std::string header(text_of(start).substr(0, text_of(start).find('\n', 10)));
  std::smatch type;
  std::smatch shape;
  if (!std::regex_search(header, type, std::regex(R"('descr': '[<|]([iu])([1248])')")) ||
      !std::regex_search(header, shape, std::regex(R"('shape': \((?:1, )?(\d{1,9})(?:,|, 1)?\))")))
    refuse(source, "is no .npy array of one row of little-endian integers");
  const uint64_t unit = std::stoul(type[2]);
  const Tensor list{.dtype = fmt::format("{}{}", type[1] == "i" ? 'I' : 'U', 8 * unit),
                    .offset = header.size() + 1,
                    .size_bytes = std::stoul(shape[1]) * unit};
  const auto ids =
      list.offset + list.size_bytes <= file.size() ? list.integers(file, kMaxRows) : std::nullopt;
  if (!ids) refuse(source, "is cut short, or too long");
  std::vector<Token> tokens(ids->size());
  std::ranges::transform(*ids, tokens.begin(), [&](int64_t id) { return token_of(id, source); });
  return tokens;
}

// Returns the tokens of a list, alone or as a batch of one, which may stand under a usual key.
std::vector<Token> tokens_in(const Json& json, std::string_view source) {
  const Json* list = &json;
  for (const char* key : {"tokens", "input_ids", "ids"}) {
    if (list == &json && json.contains(key)) list = &json[key];
  }
  if (list->is_array() && list->size() == 1 && list->front().is_array()) list = &list->front();
  if (!list->is_array() || std::ranges::any_of(*list, &Json::is_structured))
    refuse(source, R"(has no list of token ids; give [1, 2, 3] or {"tokens": [1, 2, 3]})");
  if (const auto odd = std::ranges::find_if_not(*list, &Json::is_number_integer);
      odd != list->end())
    refuse(source, fmt::format("has {:.40} in its list, which is no token id", odd->dump()));
  std::vector<Token> tokens(list->size());
  std::ranges::transform(*list, tokens.begin(), [&](int64_t id) { return token_of(id, source); });
  return tokens;
}

std::vector<Token> parse_numbers(std::string_view text, std::string_view source) {
  constexpr std::string_view kBetween = " \t\n,;[]";
  std::vector<Token> tokens;
  for (size_t at = 0; (at = text.find_first_not_of(kBetween, at)) != std::string_view::npos;) {
    const std::string_view word = text.substr(at, text.find_first_of(kBetween, at) - at);
    // numpy's savetxt writes integers as floats.
    double id = -1;
    if (std::from_chars(word.data(), word.data() + word.size(), id).ptr !=
            word.data() + word.size() ||
        !(id >= 0 && id <= INT32_MAX) || id != static_cast<Token>(id) ||
        (word.find('.') != std::string_view::npos && word.find('e') == std::string_view::npos &&
         !word.ends_with(".0"))) {
      refuse(source, fmt::format("has '{:.20}' in line {}, which is no token id", word,
                                 1 + std::ranges::count(text.substr(0, at), '\n')));
    }
    tokens.push_back(static_cast<Token>(id));
    at += word.size();
  }
  return tokens;
}

ManifestEntry entry_of(const Json& json, const fs::path& folder, const std::string& source) {
  if (!json.is_object()) refuse(source, "is no JSON object");
  ManifestEntry entry;
  for (const auto& [key, value] : json.items()) {
    if (value.is_null()) continue;
    if (key == "tokens") {
      entry.tokens = value.is_string() ? read_token_list(folder / value.get<std::string>())
                                       : tokens_in(value, source);
    } else if ((key == "meta" || key == "labels") && value.is_object()) {
      for (const auto& [label, text] : value.items()) {
        if (text.is_structured())
          refuse(source, fmt::format("has a label '{}' that is no text or number", label));
        entry.labels[label] = text.is_string() ? text.get<std::string>() : text.dump();
      }
    } else if ((key == "file" || key == "path") && value.is_string()) {
      entry.file = value;
    } else if (key == "name" && value.is_string()) {
      entry.name = value;
    } else {
      refuse(
          source,
          fmt::format("has an unknown or malformed '{}'; the keys are file, name, tokens and meta",
                      key));
    }
  }
  if (entry.file.empty()) entry.file = entry.name.value_or("");
  if (entry.file.empty()) refuse(source, "names no file");
  return entry;
}

}  // namespace

std::vector<Token> read_token_list(const fs::path& path) {
  if (std::error_code ignored; fs::is_regular_file(path, ignored)) {
    const std::unique_ptr<File> file = local_file_system().open(path, Access::kRead);
    Bytes start(std::min<uint64_t>(kNpyMagic.size(), file->size()));
    file->read(0, start);
    if (text_of(start) == kNpyMagic) return parse_npy(*file, path.string());
  }
  const std::string text = read_text_file(path);
  const Json json = Json::parse(text, nullptr, false);
  return json.is_structured() ? tokens_in(json, path.string()) : parse_numbers(text, path.string());
}

std::vector<ManifestEntry> read_manifest(const fs::path& path) {
  const std::string text = read_text_file(path);
  std::vector<ManifestEntry> entries;
  size_t number = 0;
  for (const auto range : std::views::split(text, '\n')) {
    const std::string_view line(range.begin(), range.end());
    ++number;
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    entries.push_back(entry_of(Json::parse(line, nullptr, false), path.parent_path(),
                               fmt::format("line {} of {}", number, path.string())));
    entries.back().line = number;
  }
  if (entries.empty()) refuse(path.string(), "names no file");
  return entries;
}

}  // namespace kvtrie
