#pragma once

#include "tools/engine/engine.h"

namespace kvtrie {

// This class cuts texts into the passages that `train` runs through the model.
class TrainingText {
 public:
  // A passage has at most `context_tokens`.
  TrainingText(const Engine& engine, size_t context_tokens)
      : engine_(engine), context_tokens_(context_tokens) {}

  // Adds a plain text, or a file of chats, of which each gives one passage.
  void add(const std::filesystem::path& path, std::string_view text);

  // Returns passages of up to `most_tokens` in all. The files get equal shares while they last, and
  // each share comes from all over its file.
  std::vector<std::vector<Token>> choose(size_t most_tokens) const;

 private:
  const Engine& engine_;
  size_t context_tokens_;
  std::vector<std::vector<std::vector<Token>>> files_;
};

}  // namespace kvtrie
