#pragma once

#include "tools/engine/engine.h"

namespace kvtrie {

// `capture --help` says this of the command and its inputs.
extern const std::string_view kCaptureDetails;

// A text or a chat that `capture` makes a session of.
struct CaptureText {
  std::string name;
  std::string plain;
  std::optional<Chat> chat;    // A plain text has none.
  std::filesystem::path file;  // The chat was read from here.
  bool is_system_prompt = false;
  std::vector<Token> tokens;

  void tokenize(const Engine& engine);
};

// Splits what --prompt or --file gave into sessions, and checks their names. `file` and `name` are
// the values of --file and --name. Only a file can hold chats.
std::vector<CaptureText> capture_texts(const std::string& prompt,
                                       const std::optional<std::string>& file,
                                       const std::optional<std::string>& name, bool for_server);

}  // namespace kvtrie
