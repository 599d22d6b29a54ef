// The part of ArchiveWriter that frees space in place (spec, "Freed space").

#include "format/container/archive_writer.h"

namespace kvtrie {
namespace {

// A file system keeps readers of the file out while it punches, so each call is kept short.
constexpr uint64_t kPunchBytes = uint64_t{8} << 20;
constexpr uint8_t kPaddingByte = 0xff;

// Returns whether an entry of the index leads to something that stays.
bool leads_to_live(const IndexKey& key, const std::string& value, const LiveRecords& live) {
  bool is_live = false;
  switch (key.table()) {
    case IndexTable::kBlocks:
      return live.blocks.contains(key.digest());
    case IndexTable::kSegments:
      return live.segments.contains(key.digest());
    case IndexTable::kProfiles:
      return live.profiles.contains(key.digest());
    case IndexTable::kEdges:
    case IndexTable::kAnchors:
      survives_damage([&] {
        ByteReader in(bytes_of(value), "the index");
        is_live = live.segments.contains(read_place(in).segment);
      });
      return is_live;
    case IndexTable::kSessions:
    case IndexTable::kUses:
    case IndexTable::kTokens:
    case IndexTable::kProfileChoices:
    case IndexTable::kNotes:
      return true;
    case IndexTable::kFreedSpace:
      break;
  }
  return false;
}

bool points_to_record(IndexTable table) {
  return table == IndexTable::kBlocks || table == IndexTable::kSegments ||
         table == IndexTable::kSessions || table == IndexTable::kUses ||
         table == IndexTable::kProfiles || table == IndexTable::kNotes;
}

}  // namespace

void ArchiveWriter::free_all_but(const LiveRecords& live) {
  Index fresh;
  std::vector<ByteRange> kept;
  index_.for_each([&](const IndexKey& key, const std::string& value) {
    if (!leads_to_live(key, value, live)) return;
    if (points_to_record(key.table())) {
      const uint64_t offset = ByteReader(bytes_of(value), "the index").varint();
      const std::optional<RecordHeader> header = read_record_header(*file_, offset, end_);
      if (!header && key.table() == IndexTable::kSessions)
        fail(ErrorKind::kCorrupt, "the record at byte {} is unreadable", offset);
      // Nothing can read a record without its header, and packing its file again replaces it.
      if (!header) return;
      kept.push_back({.begin = offset, .end = header->end()});
    }
    fresh.put(key, value);
  });
  FreedSpace freed = FreedSpace::around(std::move(kept), end_);
  freed.removals = pending_.removals;
  const Bytes payload = freed.encode();
  if (payload.size() > kMaxPayloadBytes) {
    fail(ErrorKind::kUnsupported, Remedy::kCompact, "{} would have too many holes",
         path().string());
  }
  index_ = std::move(fresh);
  segments_.clear();
  features_ |= kFreedSpaceFeature;
  // A rebuild needs this list, so one bad sector must not take it together with the index.
  append(RecordKind::kFree, {}, payload);
  append(RecordKind::kIndex, {}, Bytes(kSectorBytes, kPaddingByte));
  append(RecordKind::kFree, {}, payload);
}

bool ArchiveWriter::can_punch_holes() {
  // A hole beyond the end changes nothing.
  return file_->punch_hole(file_->size() + kSectorBytes, kSectorBytes);
}

void ArchiveWriter::punch_holes() {
  const FreedSpace freed = read_freed_space();
  if (freed.ranges.empty()) return;
  // Both commit slots must durably hold a state that needs none of those bytes.
  transact([] {});
  for (const ByteRange& range : freed.ranges) {
    const ByteRange hole = range.whole_sectors();
    for (uint64_t at = hole.begin; (at = file_->skip_hole(at)) < hole.end;) {
      // NTFS frees only whole units of 64 KiB, so no piece ends inside one.
      const uint64_t end = std::min(hole.end, (at / kPunchBytes + 1) * kPunchBytes);
      if (!file_->punch_hole(at, end - at)) return;
      at = end;
    }
  }
}

void ArchiveWriter::wipe_freed_space() {
  Bytes sector;
  for (const ByteRange& range : read_freed_space().ranges) {
    for (uint64_t at = range.begin; (at = file_->skip_hole(at)) < range.end; at += sector.size()) {
      sector.resize(std::min(range.end - at, kSectorBytes - at % kSectorBytes));
      file_->read(at, sector);
      if (std::ranges::count(sector, 0) == std::ssize(sector)) continue;
      std::ranges::fill(sector, 0);
      file_->write(at, sector);
    }
  }
  file_->sync();
}

}  // namespace kvtrie
