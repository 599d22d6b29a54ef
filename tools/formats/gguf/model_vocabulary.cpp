#include "tools/formats/gguf/model_vocabulary.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "tools/formats/parsing/source_cursor.h"
#include "tools/formats/text/text_file.h"

namespace kvtrie {
namespace {

constexpr size_t kMostTokens = size_t{1} << 21;
constexpr uint64_t kLongestToken = 1 << 16;

// GGUF has these types for the tokens that are written as they are.
constexpr int32_t kControlToken = 3;
constexpr int32_t kUserDefinedToken = 4;

// A byte-level tokenizer writes a printable byte as the character of that number, and the others,
// in order, as the characters from U+0100 on. This returns the byte of each character.
constexpr auto kByteOfCharacter = [] {
  std::array<uint8_t, 512> bytes{};
  size_t next = 256;
  for (size_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    bytes[is_printable ? byte : next++] = static_cast<uint8_t>(byte);
  }
  return bytes;
}();

std::string byte_level_piece(std::string_view token) {
  std::string piece;
  for (size_t at = 0; at < token.size(); ++at) {
    const auto lead = static_cast<uint8_t>(token[at]);
    const bool is_pair = lead >= 0xc2 && lead <= 0xc5 && at + 1 < token.size();
    piece += static_cast<char>(
        is_pair ? kByteOfCharacter[(lead & 0x1fU) << 6U | (token[++at] & 0x3fU)] : lead);
  }
  return piece;
}

// SentencePiece writes a space as U+2581, and a single byte as in <0x0A>.
std::string sentence_piece(std::string_view token) {
  constexpr std::string_view kSpace = "\u2581";
  if (uint8_t byte = 0; token.size() == 6 && token.starts_with("<0x") && token.back() == '>' &&
                        std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5])
    return {static_cast<char>(byte)};
  std::string piece;
  for (size_t at = 0; (at = token.find(kSpace)) != std::string_view::npos;
       token.remove_prefix(at + kSpace.size()))
    piece.append(token.substr(0, at)) += ' ';
  return piece.append(token);
}

}  // namespace

Vocabulary gguf_vocabulary(const Source& file, const GgufModel& model) {
  SourceCursor::expect(model.vocabulary <= kMostTokens, "it has too many tokens");
  SourceCursor tokens(file);
  SourceCursor types(file);
  tokens.seek(model.tokens_offset);
  types.seek(model.token_types_offset);
  Vocabulary vocabulary;
  while (model.tokens_offset != 0 && vocabulary.size() < model.vocabulary) {
    const uint64_t size = tokens.u64();
    SourceCursor::expect(size <= kLongestToken, "a token in it is too long");
    const std::string_view token = text_of(tokens.bytes(size));
    const int32_t type = model.token_types_offset != 0 ? types.i32() : 0;
    vocabulary.add(type == kControlToken || type == kUserDefinedToken ? std::string(token)
                   : model.tokenizer == "gpt2"                        ? byte_level_piece(token)
                                                                      : sentence_piece(token));
  }
  return vocabulary;
}

Vocabulary hugging_face_vocabulary(std::string_view tokenizer_json) try {
  using Json = nlohmann::json;
  const Json tokenizer = Json::parse(tokenizer_json);
  const auto is_byte_level = [](const Json& decoder) {
    return decoder.is_object() && decoder.value("type", "") == "ByteLevel";
  };
  const Json::json_pointer sequence("/decoder/decoders");
  const bool has_bytes =
      (tokenizer.contains("decoder") && is_byte_level(tokenizer["decoder"])) ||
      (tokenizer.contains(sequence) && std::ranges::any_of(tokenizer[sequence], is_byte_level));

  std::vector<std::string> pieces;
  const auto piece_of = [&](size_t id) -> std::string& {
    SourceCursor::expect(id < kMostTokens, "it has too many tokens");
    pieces.resize(std::max(pieces.size(), id + 1));
    return pieces[id];
  };
  // A unigram model lists its tokens with their scores, and any other maps them to their ids.
  const Json& listed = tokenizer.at("model").at("vocab");
  for (const auto& [key, value] : listed.items()) {
    const std::string token = listed.is_array() ? value.at(0).get<std::string>() : key;
    piece_of(listed.is_array() ? pieces.size() : value.get<size_t>()) =
        has_bytes ? byte_level_piece(token) : sentence_piece(token);
  }
  if (const auto added = tokenizer.find("added_tokens"); added != tokenizer.end()) {
    for (const Json& token : *added)
      piece_of(token.at("id").get<size_t>()) = token.at("content").get<std::string>();
  }
  Vocabulary vocabulary;
  for (const std::string& piece : pieces) vocabulary.add(piece);
  return vocabulary;
} catch (const nlohmann::json::exception& error) {
  fail(ErrorKind::kCorrupt, "the tokenizer is malformed: {}", error.what());
}

std::optional<Vocabulary> read_vocabulary(const std::filesystem::path& path,
                                          const GgufModel& model) try {
  Vocabulary vocabulary =
      model.is_folder ? hugging_face_vocabulary(read_text_file(path / "tokenizer.json"))
                      : gguf_vocabulary(*local_file_system().open(path, Access::kRead), model);
  if (!model.is_folder) vocabulary.file_name = path.stem().string();
  return vocabulary.size() != 0 ? std::optional(std::move(vocabulary)) : std::nullopt;
} catch (const Error& error) {
  if (error.kind() == ErrorKind::kInterrupted) throw;
  return std::nullopt;
}

}  // namespace kvtrie
