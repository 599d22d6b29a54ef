#include "format/compact/live_records.h"

#include <algorithm>

namespace kvtrie {
namespace {

// These bound an entry of the index with its part of the nodes above, and a range in both lists of
// freed space. A session has an entry for itself, one for its use, and up to four among the tokens.
constexpr uint64_t kEntryBytes = 48;
constexpr uint64_t kRangeBytes = 24;
constexpr uint64_t kSessionEntries = 6;
// A segment has an entry for itself, and up to two edges.
constexpr uint64_t kSegmentEntries = 3;

void add_profile(Archive& archive, Digest id, LiveRecords& live) {
  if (!live.profiles.insert(id).second) return;
  survives_damage([&] {
    for (const StoredPredictor& predictor : archive.read_profile(id).predictors) {
      for (const Chunk& chunk : predictor.chunks) live.blocks.insert(chunk.block);
    }
  });
}

}  // namespace

LiveRecords find_live_records(Archive& archive, const Footprint& footprint,
                              const Ownership& ownership) {
  LiveRecords live;
  for (uint32_t s = 0; s < footprint.shares.size(); ++s) {
    const Footprint::Share& share = footprint.shares[s];
    if (ownership.owner(s) == Ownership::kNobody) continue;
    if (share.content == Content::kProfiles) {
      add_profile(archive, share.id, live);
    } else if (share.content == Content::kStates || share.content == Content::kOpaque) {
      live.blocks.insert(share.id);
    } else if (share.rows != 0 && live.segments.insert(share.id).second) {
      const std::shared_ptr<const Segment> segment = archive.read_segment(share.id);
      for (const Band& band : segment->bands) live.blocks.insert(band.block);
    }
  }
  std::vector<Digest> choices;
  archive.index().for_each(
      [&](const IndexKey&, const std::string& value) {
        ByteReader in(bytes_of(value), "the index");
        choices.push_back(read_digest(in));
      },
      IndexTable::kProfileChoices);
  for (const Digest id : choices) add_profile(archive, id, live);
  return live;
}

std::vector<RecordHeader> headers_of(Archive& archive, const LiveRecords& live) {
  std::vector<RecordHeader> headers;
  const auto add = [&](const LiveRecords::Ids& ids, IndexTable table, RecordKind kind) {
    for (const Digest id : ids) {
      if (const auto header = archive.find_record(table, kind, id)) headers.push_back(*header);
    }
  };
  add(live.blocks, IndexTable::kBlocks, RecordKind::kBlock);
  add(live.segments, IndexTable::kSegments, RecordKind::kSegment);
  add(live.profiles, IndexTable::kProfiles, RecordKind::kProfile);
  std::ranges::sort(headers, {}, &RecordHeader::offset);
  return headers;
}

uint64_t occupied_after_freeing(Archive& archive, const LiveRecords& live,
                                std::span<const SessionEntry> sessions) {
  std::vector<ByteRange> kept;
  const auto keep = [&](const std::optional<RecordHeader>& header) {
    if (header) kept.push_back({.begin = header->offset, .end = header->end()});
  };
  std::ranges::for_each(headers_of(archive, live), keep);
  uint64_t index_bytes =
      kEntryBytes * (live.blocks.size() + kSegmentEntries * live.profiles.size());
  for (const Digest id : live.segments)
    index_bytes += kEntryBytes * (kSegmentEntries + archive.read_segment(id)->anchors.size());
  for (const RecordHeader& note : archive.notes()) {
    keep(note);
    index_bytes += kEntryBytes;
  }
  for (const SessionEntry& entry : sessions) {
    const Digest key = session_key(entry.name);
    keep(archive.find_record(IndexTable::kSessions, RecordKind::kSession, key));
    keep(archive.find_record(IndexTable::kUses, RecordKind::kUse, key));
    index_bytes += kEntryBytes * kSessionEntries + entry.name.size();
  }
  const FreedSpace freed = FreedSpace::around(std::move(kept), archive.size_bytes());
  // A sector lies between those lists. The removals may reach into another, and the commit a third.
  return archive.size_bytes() - freed.hole_bytes() + index_bytes +
         kRangeBytes * freed.ranges.size() + 3 * kSectorBytes;
}

}  // namespace kvtrie
