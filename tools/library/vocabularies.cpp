#include "tools/library/vocabularies.h"

#include "tools/formats/gguf/model_vocabulary.h"

namespace kvtrie {
namespace {

Digest note_key(Digest weights) {
  Bytes name;
  ByteWriter out(name);
  out.bytes(bytes_of(std::string_view("vocabulary")));
  write_digest(weights, out);
  return digest_of(name);
}

std::optional<Vocabulary> vocabulary_of(const ModelSpec& model) {
  const std::optional<GgufModel>& header = model.header();
  return header ? read_vocabulary(model.settings().path.value_or(""), *header) : std::nullopt;
}

}  // namespace

void store_vocabulary(ArchiveWriter& archive, const ModelSpec& model) {
  const Digest key = note_key(model.identity().weights);
  if (!model.header() || has_note(archive, key)) return;
  const std::optional<Vocabulary> vocabulary = vocabulary_of(model);
  const Bytes content = vocabulary ? vocabulary->encode() : Bytes();
  if (vocabulary && content.size() <= kMaxNoteBytes) archive.put_note(key, content);
}

void copy_vocabularies(Archive& from, std::span<const SessionEntry> sessions, ArchiveWriter& to) {
  std::set<Digest> models;
  for (const SessionEntry& entry : sessions)
    survives_damage([&] { models.insert(from.read_info(entry).identity.weights); });
  for (const Digest weights : models) {
    if (!has_note(to, note_key(weights))) copy_note(from, note_key(weights), to);
  }
}

const Vocabulary* Vocabularies::of(const ModelIdentity& model) {
  const auto [place, is_new] = loaded_.try_emplace(model.weights);
  std::optional<Vocabulary>& vocabulary = place->second;
  if (is_new) {
    if (const std::optional<Bytes> content = read_note(archive_, note_key(model.weights)))
      survives_damage([&] { vocabulary = Vocabulary::decode(*content); });
    if (!vocabulary && given_ != nullptr &&
        (!model.is_known() || model.weights == given_->identity().weights))
      vocabulary = vocabulary_of(*given_);
  }
  return vocabulary ? &*vocabulary : nullptr;
}

}  // namespace kvtrie
