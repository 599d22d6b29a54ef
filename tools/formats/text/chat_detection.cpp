#include "tools/formats/text/chat_detection.h"

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace kvtrie {
namespace {

using Json = nlohmann::json;

// Servers take OpenAI's "developer" for "system". The other second names are ShareGPT's.
constexpr auto kSpeakers = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"system", "system"},
    {"developer", "system"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"chatgpt", "assistant"},
    {"bing", "assistant"},
    {"bard", "assistant"},
    {"model", "assistant"},
    {"tool", "tool"},
});

// This follows a parse, and stops it at the first message that lies where a chat would have it.
class MessageFinder final : public nlohmann::json_sax<Json> {
 public:
  bool found() const { return found_; }

  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    Level& level = levels_.back();
    level.key = name;
    if (name == "content" || name == "value" || name == "tool_calls") level.has_content = true;
    return goes_on();
  }

  bool string(std::string& text) override {
    if (levels_.empty()) return false;
    Level& level = levels_.back();
    // In a bare list, only a usual speaker tells a message from a record of some other kind.
    if ((level.key == "role" || level.key == "from") &&
        (role_of_speaker(text) || std::ranges::any_of(levels_, names_messages)))
      level.has_speaker = true;
    return goes_on();
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const std::string& /*text*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool parse_error(size_t /*offset*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  // A level is an object or an array that is still open. An array's key stays empty.
  struct Level {
    std::string key;
    bool has_speaker = false;
    bool has_content = false;
  };

  // No schema of a tool is nested this deeply, and the bound keeps a text of brackets cheap.
  static constexpr size_t kDeepest = 256;

  static bool names_messages(const Level& level) {
    return std::ranges::count(kMessageListKeys, level.key) != 0;
  }

  bool open() {
    levels_.emplace_back();
    return levels_.size() <= kDeepest;
  }

  bool close() {
    levels_.pop_back();
    return true;
  }

  bool goes_on() {
    const auto leads_to_messages = [](const Level& level) {
      return level.key.empty() || names_messages(level);
    };
    found_ = levels_.back().has_speaker && levels_.back().has_content &&
             std::all_of(levels_.begin(), levels_.end() - 1, leads_to_messages);
    return !found_;
  }

  std::vector<Level> levels_;
  bool found_ = false;
};

}  // namespace

std::optional<std::string_view> role_of_speaker(std::string_view speaker) {
  for (const auto& [name, role] : kSpeakers) {
    if (name == speaker) return role;
  }
  return std::nullopt;
}

bool begins_with_chat(std::string_view text) {
  MessageFinder finder;
  Json::sax_parse(text, &finder, Json::input_format_t::json, false);
  return finder.found();
}

}  // namespace kvtrie
