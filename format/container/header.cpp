#include "format/container/header.h"

#include <algorithm>

#include "format/hash/digest.h"

namespace kvtrie {
namespace {

// The high bit and the line feed reveal a transfer in text mode.
constexpr std::array<uint8_t, 8> kMagic{0x89, 'K', 'V', 'T', 'R', 'I', 'E', '\n'};
constexpr size_t kSlotBytes = kMagic.size() + 8 + kCommitBytes + 8;
using SlotBytes = std::array<uint8_t, kSlotBytes>;

// Returns the slot's bytes, with zeros for any that lie past the end of the file.
SlotBytes slot_bytes(const Source& file, size_t slot) {
  SlotBytes bytes{};
  const uint64_t offset = slot * kSectorBytes;
  const uint64_t size = file.size();
  if (size > offset)
    file.read(offset, ByteSpan(bytes).first(std::min<uint64_t>(kSlotBytes, size - offset)));
  return bytes;
}

bool has_magic(const SlotBytes& bytes) {
  return std::equal(kMagic.begin(), kMagic.end(), bytes.begin());
}

std::optional<Commit> read_slot(const File& file, size_t slot) {
  const SlotBytes bytes = slot_bytes(file, slot);
  ByteReader in(bytes, "a commit slot");
  in.bytes(kMagic.size());
  const uint32_t version = in.u32();
  const Features features = in.u32();
  Commit commit = read_commit(in);
  commit.features = features;
  if (!has_magic(bytes) || !checksum_matches(ByteView(bytes).first(kSlotBytes - 8), 0, in.u64())) {
    return std::nullopt;
  }
  if (version != kFormatVersion || (features & ~kKnownFeatures) != 0) {
    fail(ErrorKind::kUnsupported,
         "{} has format version {} and features {:#x}, and this kvtrie reads version {} with "
         "features {:#x}; upgrade it",
         file.path().string(), version, features, kFormatVersion, kKnownFeatures);
  }
  if (commit.end < kFirstRecordOffset || commit.index_root >= commit.end) return std::nullopt;
  return commit;
}

}  // namespace

Commit read_commit(ByteReader& in) {
  return {.sequence = in.u64(),
          .end = in.u64(),
          .index_root = in.u64(),
          .sessions = in.u64(),
          .removals = in.u64()};
}

void write_commit(const Commit& commit, ByteWriter& out) {
  for (const uint64_t field :
       {commit.sequence, commit.end, commit.index_root, commit.sessions, commit.removals}) {
    out.u64(field);
  }
}

bool has_archive_magic(const Source& file) {
  return has_magic(slot_bytes(file, 0)) || has_magic(slot_bytes(file, 1));
}

Slots read_slots(const File& file) {
  const Slots slots{read_slot(file, 0), read_slot(file, 1)};
  if (!slots[0] && !slots[1] && !has_archive_magic(file)) {
    fail(ErrorKind::kCorrupt, "{} is not a kvtrie archive{}", file.path().string(),
         file.size() == 0 ? ": it is empty" : "");
  }
  return slots;
}

void write_slot(Sink& file, size_t slot, const Commit& commit) {
  Bytes bytes;
  ByteWriter out(bytes);
  out.bytes(kMagic);
  out.u32(kFormatVersion);
  out.u32(commit.features);
  write_commit(commit, out);
  out.u64(checksum_of(bytes));
  file.write(slot * kSectorBytes, bytes);
}

void write_empty_header(Sink& file) {
  file.write(0, Bytes(kFirstRecordOffset));
  for (const size_t slot : {0U, 1U}) write_slot(file, slot, Commit());
}

}  // namespace kvtrie
