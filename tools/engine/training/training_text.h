#pragma once

#include "tools/engine/engine.h"

namespace kvtrie {

// Cuts texts into the passages that `train` runs through the model.
class TrainingText {
 public:
  // A passage has at most `context_tokens`.
  TrainingText(const Engine& engine, size_t context_tokens)
      : engine_(engine), context_tokens_(context_tokens) {}

  // A .jsonl file has a chat on each line.
  void add(const std::filesystem::path& path, std::string_view text);

  // Up to so many tokens: equal shares of the files while they last, from all over each file.
  std::vector<std::vector<Token>> choose(size_t most_tokens) const;

 private:
  const Engine& engine_;
  size_t context_tokens_;
  std::vector<std::vector<std::vector<Token>>> files_;
};

}  // namespace kvtrie
