#include "tools/library/token_meanings.h"

#include "tools/formats/gguf/model_vocabulary.h"
#include "tools/formats/text/text_file.h"

namespace kvtrie {
namespace {

// An added token of SentencePiece has U+2581 for a space in some files, and a space in others.
std::string with_plain_spaces(std::string_view piece) {
  constexpr std::string_view kSpace = "\u2581";
  std::string plain(piece);
  for (size_t at = 0; (at = plain.find(kSpace, at)) != std::string::npos;)
    plain.replace(at, kSpace.size(), " ");
  return plain;
}

}  // namespace

Vocabulary read_tokenizer(const std::filesystem::path& path) {
  std::error_code ignored;
  return hugging_face_vocabulary(read_text_file(
      std::filesystem::is_directory(path, ignored) ? path / "tokenizer.json" : path));
}

void check_same_meanings(std::span<const Token> tokens, const Vocabulary& vocabulary,
                         const ModelSpec& model, std::string_view owner) {
  const std::string path = model.settings().path.value_or("");
  const std::optional<GgufModel>& header = model.header();
  const std::optional<Vocabulary> own = header ? read_vocabulary(path, *header) : std::nullopt;
  if (!own) fail(ErrorKind::kUnsupported, "{} has no vocabulary that can be read", path);
  for (const Token token : tokens) {
    if (token < 0 || std::cmp_greater_equal(token, std::min(own->size(), vocabulary.size()))) {
      fail(ErrorKind::kModelMismatch, "{} has the token {}, which is not in both vocabularies",
           owner, token);
    }
    if (with_plain_spaces(vocabulary.piece(token)) != with_plain_spaces(own->piece(token))) {
      fail(ErrorKind::kModelMismatch,
           "{} has the token {}, which is {:?} to {}, but {:?} to the other model", owner, token,
           own->piece(token), path, vocabulary.piece(token));
    }
  }
}

}  // namespace kvtrie
