#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codec/bytes.h"
#include "codec/model/weights.h"

namespace kvtrie {

// A vocabulary has the bytes that each of a model's tokens stands for. An archive keeps it as a
// note (spec, "Notes"), so that a session's text can be read with no model, and is stored only
// once, as its tokens.
class Vocabulary {
 public:
  // Throws if the content is malformed.
  static Vocabulary decode(ByteView content);
  Bytes encode() const;

  void add(std::string_view piece);
  size_t size() const { return starts_.size() - 1; }

  // Returns the token's bytes, or U+FFFD if there is no such token.
  std::string_view piece(Token token) const {
    const auto index = static_cast<size_t>(token);
    if (index >= size()) return "\uFFFD";
    return {&pieces_[starts_[index]], starts_[index + 1] - starts_[index]};
  }

  // People often know a model by the name of its file, which this is without its extension.
  std::string file_name;

 private:
  std::string pieces_;
  std::vector<uint32_t> starts_{0};
};

}  // namespace kvtrie
