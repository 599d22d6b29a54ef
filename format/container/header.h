#pragma once

#include <array>
#include <optional>

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"
#include "format/os/file.h"
#include "format/records/features.h"

namespace kvtrie {

constexpr uint32_t kFormatVersion = 1;

// Each commit slot has a sector to itself, so one torn write cannot harm both (spec, "Commit
// slots").
constexpr uint64_t kSectorBytes = 4096;
constexpr uint64_t kFirstRecordOffset = 2 * kSectorBytes;

// A commit is one state of the archive.
struct Commit {
  uint64_t sequence = 0;
  uint64_t end = kFirstRecordOffset;  // of the last record
  uint64_t index_root = 0;            // 0 for an empty index
  // With these, a reader that rebuilds the index can tell whether it found every record that
  // counts.
  uint64_t sessions = 0;
  uint64_t removals = 0;
  // The commit slots hold these, and a commit record does not.
  Features features = 0;

  bool operator==(const Commit&) const = default;
};

constexpr size_t kCommitBytes = 40;
Commit read_commit(ByteReader& in);
void write_commit(const Commit& commit, ByteWriter& out);

// This holds what each commit slot says, or nothing for a slot that is damaged.
using Slots = std::array<std::optional<Commit>, 2>;

// Reads both commit slots. Throws if the file is no archive, or is one of a later format.
Slots read_slots(const File& file);
void write_slot(Sink& file, size_t slot, const Commit& commit);

// Writes the header of an archive with no records.
void write_empty_header(Sink& file);

bool has_archive_magic(const Source& file);

}  // namespace kvtrie
