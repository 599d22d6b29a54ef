#include "tools/formats/text/chat_file.h"

// This makes each value know its offset, for the lines in errors. The library keeps the types that
// it changes in a namespace of their own.
#define JSON_DIAGNOSTIC_POSITIONS 1

#include <nlohmann/json.hpp>
#include <span>

#include "codec/error.h"
#include "tools/formats/text/chat_detection.h"

namespace kvtrie {
namespace {

using Json = nlohmann::json;
using Keys = std::span<const std::string_view>;

// These keys of a request or a data set change the prompt, in ways that only a model's Jinja
// template knows (llama.cpp's server-common.cpp and common/chat.cpp).
constexpr auto kUnformattedChatKeys = std::to_array<std::string_view>(
    {"tools", "functions", "documents", "instructions", "chat_template", "chat_template_kwargs",
     "enable_thinking", "thinking", "reasoning_effort", "continue_final_message", "image", "images",
     "audio", "audios", "video", "videos"});
constexpr auto kUnformattedMessageKeys = std::to_array<std::string_view>(
    {"tool_calls", "function_call", "tool_call_id", "name", "tools", "functions",
     "reasoning_content", "reasoning", "thinking", "image", "images", "audio"});
// A server's route /apply-template takes these of them, in the body of a chat completion.
constexpr auto kRequestKeys =
    std::to_array<std::string_view>({"tools", "chat_template_kwargs", "reasoning_effort",
                                     "tool_calls", "tool_call_id", "name", "reasoning_content"});
constexpr auto kSystemKeys = std::to_array<std::string_view>({"system", "system_prompt"});
constexpr auto kTextPartTypes =
    std::to_array<std::string_view>({"text", "input_text", "output_text"});

constexpr std::string_view kSpace = " \t\n";
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
// A message quotes no more of what is in the file.
constexpr size_t kLongestQuotation = 200;

bool is_named_as_lines(const std::filesystem::path& path) {
  std::string extension = path.extension().string();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<uint8_t>(c)));
  return extension == ".jsonl" || extension == ".ndjson";
}

// Returns where the next value begins. Files that were joined may each bring a byte order mark.
size_t skip_space(std::string_view text, size_t at) {
  while (true) {
    at = std::min(text.find_first_not_of(kSpace, at), text.size());
    if (!text.substr(at).starts_with(kByteOrderMark)) return at;
    at += kByteOrderMark.size();
  }
}

// Returns where the value that begins at `at` ends, by its brackets alone.
size_t end_of_value(std::string_view text, size_t at) {
  if (text[at] != '{' && text[at] != '[') return std::min(text.find('\n', at), text.size());
  bool in_string = false;
  for (size_t depth = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (in_string && c == '\\') ++at;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    if (c == '{' || c == '[') ++depth;
    if ((c == '}' || c == ']') && --depth == 0) return at + 1;
  }
  return text.size();
}

// A prompt may quote a chat, and go on to ask about it.
bool quotes_chat(std::string_view text) {
  const size_t next = skip_space(text, end_of_value(text, skip_space(text, 0)));
  constexpr std::string_view kOpeners = "{[,";
  constexpr std::string_view kClosers = "}]";
  return next != text.size() && kOpeners.find(text[next]) == std::string_view::npos &&
         kClosers.find(text[text.find_last_not_of(kSpace)]) == std::string_view::npos;
}

// Returns the value under the key, or null if there is none. Tables that are saved as JSON give
// every row every key, so a null, an empty string and an empty list count as none.
const Json* find(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  if (found == object.end() || found->empty()) return nullptr;
  return *found == "" || *found == "[]" ? nullptr : &*found;
}

bool is_message(const Json& value) { return value.contains("role") || value.contains("from"); }

bool is_chat_completion(const Json& value) {
  return value.contains("messages") && value["messages"].is_array() &&
         std::ranges::none_of(kSystemKeys,
                              [&](std::string_view key) { return find(value, key) != nullptr; }) &&
         std::ranges::all_of(value["messages"],
                             [](const Json& message) { return message.contains("role"); });
}

class ChatReader {
 public:
  ChatReader(std::string_view text, const std::filesystem::path& path, bool for_server)
      : text_(text), path_(path), for_server_(for_server) {}

  std::vector<Chat> read() {
    bool has_own_lines = true;
    bool has_array = false;
    bool is_transcript = false;
    size_t last_line = 0;
    for (start_ = skip_space(text_, 0); start_ < text_.size(); start_ = skip_space(text_, end_)) {
      end_ = end_of_value(text_, start_);
      const Json value = parse();
      const size_t line = line_at(start_);
      if (chats_.empty()) is_transcript = is_message(value) && !has_message_list(value);
      if (is_transcript) {
        if (chats_.empty()) chats_.push_back({.line = line});
        chats_.back().messages.push_back(read_message(value));
      } else if (value.is_array() && !value.empty() &&
                 (!is_message(value.front()) || has_message_list(value.front()))) {
        for (const Json& chat : value) chats_.push_back(read_chat(chat));
        has_array = true;
      } else {
        chats_.push_back(read_chat(value));
      }
      has_own_lines = has_own_lines && line != last_line && line_at(end_) == line;
      last_line = line;
    }
    if (chats_.empty()) fail(ErrorKind::kInvalidArgument, "{} holds no chats", path_.string());
    if (chats_.size() == 1 && !has_array && !is_named_as_lines(path_)) return std::move(chats_);
    for (size_t i = 0; i < chats_.size(); ++i)
      chats_[i].number = has_own_lines && !has_array ? chats_[i].line : i + 1;
    return std::move(chats_);
  }

 private:
  static bool has_message_list(const Json& value) {
    return std::ranges::any_of(kMessageListKeys, [&](auto key) { return value.contains(key); });
  }

  // Lines are counted on from the last offset that was asked for, which keeps a file linear.
  size_t line_at(size_t offset) {
    offset = std::min(offset, text_.size());
    if (offset < counted_bytes_) counted_bytes_ = counted_breaks_ = 0;
    counted_breaks_ += static_cast<size_t>(
        std::ranges::count(text_.substr(counted_bytes_, offset - counted_bytes_), '\n'));
    counted_bytes_ = offset;
    return counted_breaks_ + 1;
  }

  size_t line_of(const Json& value) { return line_at(start_ + value.start_pos()); }

  [[noreturn]] void refuse(size_t line, std::string_view why,
                           ErrorKind kind = ErrorKind::kInvalidArgument) const {
    fail(kind, "{}: {}", describe_line(path_, line), why);
  }

  [[noreturn]] void refuse_unformatted(const Json& value, std::string_view what) {
    refuse(
        line_of(value),
        fmt::format("{} would change the prompt, and only the roles and texts of messages can be "
                    "formatted here; remove it, or give the prompt as a server formats it",
                    what),
        ErrorKind::kUnsupported);
  }

  Json parse() try {
    return Json::parse(text_.substr(start_, end_ - start_));
  } catch (const Json::exception& error) {
    // The library's own line counts from the start of this value, and its quotation may be long.
    std::string_view why = error.what();
    why = why.substr(0, why.find("; last read"));
    const size_t dash = why.find(" - ");
    why = why.substr(dash != std::string_view::npos ? dash + 3 : why.find(' ') + 1,
                     kLongestQuotation);
    const auto* const syntax = dynamic_cast<const Json::parse_error*>(&error);
    const size_t first = line_at(start_);
    const size_t line = syntax != nullptr ? line_at(start_ + syntax->byte - 1) : first;
    refuse(line,
           fmt::format("this is not JSON: {}{}", why,
                       line != first ? fmt::format(", in what begins on line {}", first) : ""));
  }

  void refuse_keys(const Json& object, Keys keys) {
    for (const std::string_view key : keys) {
      const Json* const value = find(object, key);
      if (value == nullptr || (*value == false && key != "enable_thinking")) continue;
      if (!is_request_ || std::ranges::count(kRequestKeys, key) == 0)
        refuse_unformatted(*value, fmt::format("\"{}\"", key));
      needs_request_ = true;
    }
  }

  const std::string& string_of(const Json& value, std::string_view key) {
    if (!value.is_string()) refuse(line_of(value), fmt::format("\"{}\" must be a string", key));
    return value.get_ref<const std::string&>();
  }

  const std::string& text_of_part(const Json& part, std::string_view key) {
    if (!part.is_object()) return string_of(part, key);
    if (const Json* const type = find(part, "type")) {
      if (const std::string& name = string_of(*type, "type");
          std::ranges::count(kTextPartTypes, name) == 0)
        refuse_unformatted(*type, fmt::format("a part of the type {}", quoted(name)));
    }
    if (!part.contains("text"))
      refuse(line_of(part), fmt::format(R"(a part of "{}" has no "text")", key));
    return string_of(part["text"], "text");
  }

  // llama-server puts a line feed between a message's parts, and nothing between those of "system".
  std::string read_content(const Json& content, std::string_view key, std::string_view separator) {
    if (content.is_null()) return {};
    if (!content.is_array()) return text_of_part(content, key);
    std::string text;
    for (const Json& part : content) {
      if (!text.empty()) text += separator;
      text += text_of_part(part, key);
    }
    return text;
  }

  ChatMessage read_message(const Json& message) {
    if (!is_message(message))
      refuse(line_of(message),
             R"(a message must have "role" and "content", or "from" and "value")");
    refuse_keys(message, kUnformattedMessageKeys);
    const bool is_sharegpt = !message.contains("role");
    const char* const role_key = is_sharegpt ? "from" : "role";
    const char* const content_key = is_sharegpt ? "value" : "content";
    const std::string& speaker = string_of(message[role_key], role_key);
    const std::optional<std::string_view> role = role_of_speaker(speaker);
    // A server hands any "role" to the template, but never sees ShareGPT's names.
    if (is_sharegpt && !role)
      refuse_unformatted(message[role_key], fmt::format(R"("from": {})", quoted(speaker)));
    if (is_request_ && message.contains("tool_calls") && !message.contains(content_key))
      return {.role = speaker};
    if (!message.contains(content_key))
      refuse(line_of(message), fmt::format("a message has no \"{}\"", content_key));
    return {.role = std::string(role.value_or(speaker)),
            .content = read_content(message[content_key], content_key, "\n")};
  }

  // Reads what a chat has beside its messages, and returns their list, or null.
  const Json* read_settings(const Json& object, Chat& chat) {
    refuse_keys(object, kUnformattedChatKeys);
    if (const Json* const name = find(object, "name"))
      chat.name = name->is_number() ? name->dump() : string_of(*name, "name");
    if (const Json* const opens = find(object, "add_generation_prompt"))
      chat.opens_reply = *opens == true;
    for (const std::string_view key : kSystemKeys) {
      if (const Json* const system = find(object, key))
        chat.messages.push_back({.role = "system", .content = read_content(*system, key, "")});
    }
    const Json* messages = nullptr;
    for (const std::string_view key : kMessageListKeys) {
      const Json* const list = find(object, key);
      if (list == nullptr || !list->is_array()) continue;
      if (messages != nullptr)
        refuse(line_of(*list), fmt::format("\"{}\" is a second list of messages; remove one", key));
      messages = list;
    }
    return messages;
  }

  Chat read_chat(const Json& value) {
    Chat chat{.line = line_of(value)};
    is_request_ = for_server_ && is_chat_completion(value);
    needs_request_ = false;
    const Json* const messages = value.is_object() ? read_settings(value, chat) : &value;
    if (messages == nullptr || !messages->is_array() || messages->empty()) {
      refuse(chat.line, R"(a chat must have one message or more, as in )"
                        R"({"messages": [{"role": ..., "content": ...}]})");
    }
    for (const Json& message : *messages) chat.messages.push_back(read_message(message));
    if (needs_request_)
      chat.request = text_.substr(start_ + value.start_pos(), value.end_pos() - value.start_pos());
    return chat;
  }

  static std::string quoted(const std::string& text) {
    return Json(text.substr(0, kLongestQuotation))
        .dump(-1, ' ', false, Json::error_handler_t::ignore);
  }

  std::string_view text_;
  const std::filesystem::path& path_;
  bool for_server_;
  // A server would take the current chat as it is, and it has keys that only a server can format.
  bool is_request_ = false;
  bool needs_request_ = false;
  std::vector<Chat> chats_;
  size_t start_ = 0;  // of the top-level value that is being read
  size_t end_ = 0;
  size_t counted_bytes_ = 0;
  size_t counted_breaks_ = 0;
};

}  // namespace

std::optional<std::vector<Chat>> read_chats(std::string_view text,
                                            const std::filesystem::path& path, bool for_server) {
  if (!is_named_as_lines(path) && (!begins_with_chat(text) || quotes_chat(text)))
    return std::nullopt;
  return ChatReader(text, path, for_server).read();
}

std::string describe_line(const std::filesystem::path& path, size_t line) {
  return fmt::format("{}, line {}", path == "-" ? "standard input" : path.string(), line);
}

}  // namespace kvtrie
