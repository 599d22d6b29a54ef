#include "format/container/notes.h"

#include "codec/entropy/packed_bytes.h"

namespace kvtrie {
namespace {

// Returns whether the note is there, and `use` has taken its record with no sign of damage.
bool with_note(Archive& archive, Digest key,
               const std::function<void(const RecordHeader&, ByteView payload)>& use) {
  const std::optional<RecordHeader> header =
      archive.find_record(IndexTable::kNotes, RecordKind::kNote, key);
  Scratch<uint8_t> scratch;
  return header && survives_damage([&] { use(*header, archive.read_record(*header, scratch)); });
}

}  // namespace

bool has_note(Archive& archive, Digest key) {
  return with_note(archive, key, [](const RecordHeader&, ByteView) {});
}

std::optional<Bytes> read_note(Archive& archive, Digest key) {
  std::optional<Bytes> content;
  with_note(archive, key, [&](const RecordHeader&, ByteView payload) {
    ByteReader in(payload, "a note");
    Scratch<uint8_t> scratch;
    const ByteView bytes = read_packed(in, kMaxNoteBytes, scratch);
    in.finish();
    content.emplace(bytes.begin(), bytes.end());
  });
  return content;
}

void copy_note(Archive& from, Digest key, ArchiveWriter& to) {
  with_note(from, key,
            [&](const RecordHeader& header, ByteView payload) { to.copy_record(header, payload); });
}

}  // namespace kvtrie
