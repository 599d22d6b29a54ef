#include "tools/cli/flags/capture_texts.h"

#include <set>

#include "format/records/session.h"
#include "tools/engine/chat_prompt.h"

namespace kvtrie {

const std::string_view kCaptureDetails =
    "Restores the longest stored prefix of the text, prefills the rest, and stores the cache. A "
    "file of\n"
    "chats gives a session for each. It is JSON or JSON Lines, with chats such as {\"name\": ...,\n"
    "\"messages\": [{\"role\": ..., \"content\": ...}]}, or ShareGPT's; --name then goes before "
    "their names.";

namespace {

std::string name_of(const Chat& chat, const std::filesystem::path& file,
                    const std::optional<std::string>& name_flag) {
  if (!chat.name.empty()) return name_flag ? *name_flag + "/" + chat.name : chat.name;
  if (!name_flag && file == "-") {
    fail(ErrorKind::kInvalidArgument, "{}: this chat has no \"name\", so capture needs a --name",
         describe_line(file, chat.line));
  }
  if (chat.number == 0) return name_flag.value_or(file.filename().string());
  return fmt::format("{}-{}", name_flag.value_or(file.stem().string()), chat.number);
}

}  // namespace

void CaptureText::tokenize(const Engine& engine) {
  tokens = chat               ? tokenize_chat(engine, *chat, file)
           : is_system_prompt ? tokenize_system_prompt(engine, plain, file)
                              : engine.tokenize(plain, true);
}

std::vector<CaptureText> capture_texts(const std::string& prompt,
                                       const std::optional<std::string>& file_flag,
                                       const std::optional<std::string>& name_flag,
                                       bool for_server) {
  const std::filesystem::path file = file_flag.value_or("-");
  std::vector<CaptureText> texts;
  if (auto chats = file_flag ? read_chats(prompt, file, for_server) : std::nullopt) {
    for (Chat& chat : *chats)
      texts.push_back(
          {.name = name_of(chat, file, name_flag), .chat = std::move(chat), .file = file});
  } else {
    if (!name_flag && file == "-")
      fail(ErrorKind::kInvalidArgument, "capture needs a --name for the session");
    texts.push_back(
        {.name = name_flag.value_or(file.filename().string()), .plain = prompt, .file = file});
  }
  std::set<std::string> names;
  for (const CaptureText& text : texts) {
    check_new_name(text.name);
    if (!names.insert(text.name).second && text.chat) {
      fail(ErrorKind::kInvalidArgument, "{}: there are two chats named '{}'",
           describe_line(file, text.chat->line), text.name);
    }
  }
  return texts;
}

}  // namespace kvtrie
