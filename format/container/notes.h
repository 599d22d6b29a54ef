// A note is a record that no session needs in order to decode (spec, "Notes"). Release 1.0 drops
// notes when it compacts, so whoever reads one must do without it.
#pragma once

#include "format/container/archive_writer.h"

namespace kvtrie {

constexpr size_t kMaxNoteBytes = size_t{32} << 20;

// Returns whether the archive has a note of this key with a good checksum.
bool has_note(Archive& archive, Digest key);

// Returns the note's content, or nothing if it is missing or damaged.
std::optional<Bytes> read_note(Archive& archive, Digest key);

// Copies the note as it is, unless it is missing or damaged. It belongs in a transaction of `to`.
void copy_note(Archive& from, Digest key, ArchiveWriter& to);

}  // namespace kvtrie
