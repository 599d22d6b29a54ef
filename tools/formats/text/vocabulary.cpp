#include "tools/formats/text/vocabulary.h"

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"
#include "format/records/limits.h"

namespace kvtrie {
namespace {

// Longer pieces are cut, which bounds the text that a few tokens of a hostile archive can give.
constexpr size_t kMostPieceBytes = 1024;

}  // namespace

Vocabulary Vocabulary::decode(ByteView content) {
  ByteReader in(content, "a vocabulary");
  Vocabulary vocabulary;
  vocabulary.file_name = in.text(kMaxLabelBytes, "file name");
  for (size_t left = in.count(1, "number of tokens"); left > 0; --left) {
    const size_t end = vocabulary.starts_.back() + in.bounded(kMostPieceBytes, "size of a token");
    if (end > in.remaining()) in.corrupt("it ends too early");
    vocabulary.starts_.push_back(static_cast<uint32_t>(end));
  }
  vocabulary.pieces_ = text_of(in.bytes(vocabulary.starts_.back()));
  in.finish();
  return vocabulary;
}

Bytes Vocabulary::encode() const {
  Bytes content;
  ByteWriter out(content);
  out.text(file_name);
  out.varint(size());
  for (size_t token = 0; token < size(); ++token) out.varint(starts_[token + 1] - starts_[token]);
  out.bytes(bytes_of(pieces_));
  return content;
}

void Vocabulary::add(std::string_view piece) {
  pieces_ += piece.substr(0, kMostPieceBytes);
  starts_.push_back(static_cast<uint32_t>(pieces_.size()));
}

}  // namespace kvtrie
