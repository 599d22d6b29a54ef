// A cache is found by its token ids, so it can serve another program's model only if those ids
// stand for the same text there.
#pragma once

#include "tools/library/vocabularies.h"

namespace kvtrie {

// Reads a tokenizer.json of transformers, or the one in a folder. Throws if it is malformed.
Vocabulary read_tokenizer(const std::filesystem::path& path);

// Throws kModelMismatch unless each of the tokens has the same text in `vocabulary` as in the files
// of `model`. `owner` names the tokens' session in the message.
void check_same_meanings(std::span<const Token> tokens, const Vocabulary& vocabulary,
                         const ModelSpec& model, std::string_view owner);

}  // namespace kvtrie
