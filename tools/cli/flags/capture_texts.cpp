#include "tools/cli/flags/capture_texts.h"

#include <set>

#include "format/records/session.h"

namespace kvtrie {

const std::string_view kCaptureDetails =
    "Restores the longest stored prefix of the text, prefills the rest, and stores the "
    "cache. A .jsonl\n"
    "file holds a chat on each line, {\"name\": ..., \"messages\": [{\"role\": ..., "
    "\"content\": ...}]}, and\n"
    "gives a session for each; --name then goes before their names, as a folder.";

void CaptureText::tokenize(const Engine& engine) {
  tokens = engine.tokenize(messages.empty() ? plain : engine.format_chat(messages, false), true);
}

std::vector<CaptureText> capture_texts(const std::string& prompt,
                                       const std::optional<std::string>& file_flag,
                                       const std::optional<std::string>& name_flag) {
  const std::filesystem::path file = file_flag.value_or("-");
  std::vector<CaptureText> texts;
  if (is_chat_file(file)) {
    for (Chat& chat : parse_chats(prompt, file.string())) {
      const std::string name =
          chat.name.empty()
              ? fmt::format("{}-{}", name_flag.value_or(file.stem().string()), chat.line)
              : (name_flag ? *name_flag + "/" : "") + chat.name;
      texts.push_back({.name = name, .messages = std::move(chat.messages)});
    }
  } else {
    if (!name_flag && file == "-")
      fail(ErrorKind::kInvalidArgument, "capture needs a --name for the session");
    texts.push_back({.name = name_flag.value_or(file.filename().string()), .plain = prompt});
  }
  std::set<std::string> names;
  for (const CaptureText& text : texts) {
    check_new_name(text.name);
    if (!names.insert(text.name).second)
      fail(ErrorKind::kInvalidArgument, "{} has two chats named '{}'", file.string(), text.name);
  }
  return texts;
}

}  // namespace kvtrie
