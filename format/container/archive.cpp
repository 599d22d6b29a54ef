#include "format/container/archive.h"

#include <algorithm>

namespace kvtrie {
namespace {

constexpr size_t kMostCachedSegments = 1 << 16;

std::string offset_value(uint64_t offset, std::string_view name = {}) {
  Bytes bytes;
  ByteWriter out(bytes);
  out.varint(offset);
  out.bytes(bytes_of(name));
  return std::string(text_of(bytes));
}

std::string place_value(TriePlace place) {
  Bytes bytes;
  ByteWriter out(bytes);
  write_place(place, out);
  return std::string(text_of(bytes));
}

SessionEntry entry_from(const std::string& value) {
  ByteReader in(bytes_of(value), "the index");
  const uint64_t offset = in.varint();
  return {.name = std::string(text_of(in.rest())), .offset = offset};
}

std::optional<Commit> newest_of(const Slots& slots) {
  return slots[1] && (!slots[0] || slots[1]->sequence > slots[0]->sequence) ? slots[1] : slots[0];
}

}  // namespace

Archive::Archive(std::unique_ptr<File> file) : file_(std::move(file)), slots_(read_slots(*file_)) {
  // A writer may have been writing a commit slot just as it was read.
  if (!slots_[0] || !slots_[1]) slots_ = read_slots(*file_);
  const std::optional<Commit> newest = newest_of(slots_);
  health_.commits_lost = !newest || newest->end > file_->size();
  health_.slot_damaged = !health_.commits_lost && (!slots_[0] || !slots_[1]);
  commit_ = newest && !health_.commits_lost ? *newest : last_whole_commit();
  opened_end_ = commit_.end;
  reset();
}

Commit Archive::last_whole_commit() const {
  Commit last;
  Scratch<uint8_t> scratch;
  scan_records(*file_, file_->size(), [&](const RecordHeader& header) {
    if (header.kind != RecordKind::kCommit) return;
    survives_damage([&] {
      ByteReader in(read_payload(*file_, header, scratch), "a commit");
      const Commit commit = read_commit(in);
      in.finish();
      if (commit.end == header.end()) last = commit;
    });
  });
  // A commit record does not say which features it needs, so none is held against its sessions.
  last.features = kKnownFeatures;
  return last;
}

void Archive::reset() {
  open_index();
  segments_.clear();
}

void Archive::open_index() {
  end_ = commit_.end;
  features_ = commit_.features;
  index_ = Index(file_.get(), commit_.index_root, commit_.end, [this, end = commit_.end] {
    if (freeing_after(end)) throw FreedError(path());
  });
}

std::optional<Archive::Freeing> Archive::freeing_after(uint64_t end) const {
  if (holds_lock_ || health_.commits_lost) return std::nullopt;
  for (std::optional<Commit> tried;;) {
    const std::optional<Commit> newest = newest_of(read_slots(*file_));
    if (!newest || newest == tried || newest->end <= end ||
        (newest->features & kFreedSpaceFeature) == 0)
      return std::nullopt;
    uint64_t offset = 0;
    // If this index cannot be read, yet another commit may have freed it.
    const bool sound = survives_damage([&] {
      Index index(file_.get(), newest->index_root, newest->end);
      if (const auto value = index.find({IndexTable::kFreedSpace, {}}))
        offset = entry_from(*value).offset;
    });
    if (sound && offset < end) return std::nullopt;
    if (sound) return Freeing{.commit = *newest, .record_offset = offset};
    tried = newest;
  }
}

bool Archive::was_freed_since_opened() const { return freeing_after(opened_end_).has_value(); }

void Archive::check_not_freed(std::optional<uint64_t> offset) const {
  const std::optional<Freeing> freeing =
      tells_freed_records_ ? freeing_after(opened_end_) : std::nullopt;
  if (!freeing) return;
  // If that list cannot be read, yet another commit has freed it.
  bool is_freed = true;
  survives_damage([&] {
    const auto header = read_record_header(*file_, freeing->record_offset, freeing->commit.end);
    Scratch<uint8_t> scratch;
    if (offset && header)
      is_freed = FreedSpace::decode(read_payload(*file_, *header, scratch), header->offset)
                     .contains(*offset);
  });
  if (is_freed) throw FreedError(path());
}

ByteView Archive::read_record(const RecordHeader& header, Scratch<uint8_t>& scratch) const try {
  return read_payload(*file_, header, scratch);
} catch (const Error& error) {
  if (error.kind() == ErrorKind::kCorrupt) check_not_freed(header.offset);
  throw;
}

uint64_t Archive::occupied_bytes() {
  uint64_t hole_bytes = 0;
  survives_damage([&] {
    if ((features_ & kFreedSpaceFeature) == 0) return;
    const std::optional<std::string> value = look_up(IndexTable::kFreedSpace, {});
    if (!value) return;
    ByteReader in(bytes_of(*value), "the index");
    in.varint();
    hole_bytes = in.bounded(end_.load(), "size of the holes");
  });
  return std::max(file_->size(), end_.load()) - hole_bytes;
}

FreedSpace Archive::read_freed_space() {
  if ((features_ & kFreedSpaceFeature) == 0 || !look_up(IndexTable::kFreedSpace, {})) return {};
  const std::optional<RecordHeader> header =
      find_record(IndexTable::kFreedSpace, RecordKind::kFree, {});
  if (!header) fail(ErrorKind::kCorrupt, "the list of freed space is unreadable");
  Scratch<uint8_t> scratch;
  return FreedSpace::decode(read_record(*header, scratch), header->offset);
}

void Archive::enter(const RecordHeader& header, ByteView payload) {
  const auto put = [&](IndexTable table, Digest key, std::string value) {
    index_.put({table, key}, std::move(value));
  };
  switch (header.kind) {
    case RecordKind::kBlock:
      return put(IndexTable::kBlocks, header.key, offset_value(header.offset));
    case RecordKind::kSegment: {
      const Segment segment = decode_segment(payload);
      put(IndexTable::kSegments, header.key, offset_value(header.offset));
      if (segment.lead != 0) {
        put(IndexTable::kEdges, edge_key(segment.parent, segment.lead),
            place_value({header.key, 1}));
      }
      if (!segment.source.hashes.empty()) {
        put(IndexTable::kEdges, edge_key(segment.parent, segment.source.hashes.front().low),
            place_value({header.key, 1}));
      }
      for (const Anchor& anchor : segment.anchors) {
        put(IndexTable::kAnchors, anchor_key(anchor.probe),
            place_value({header.key, anchor.row + 1}));
      }
      return;
    }
    case RecordKind::kSession:
      return put(IndexTable::kSessions, header.key,
                 offset_value(header.offset, decode_session_info(payload).name));
    case RecordKind::kRemoval:
      index_.erase({IndexTable::kUses, header.key});
      return index_.erase({IndexTable::kSessions, header.key});
    case RecordKind::kUse:
      return put(IndexTable::kUses, header.key, offset_value(header.offset));
    case RecordKind::kProfile: {
      const Profile profile = decode_profile(payload);
      put(IndexTable::kProfiles, header.key, offset_value(header.offset));
      const std::string id(text_of(bytes_of(std::array{header.key.low, header.key.high})));
      for (const StoredPredictor& predictor : profile.predictors) {
        put(IndexTable::kProfileChoices, predictor.kind.choice_key(&profile.identity), id);
        put(IndexTable::kProfileChoices, predictor.kind.choice_key(nullptr), id);
      }
      return;
    }
    case RecordKind::kFree:
      return put(IndexTable::kFreedSpace, {},
                 offset_value(header.offset) +
                     offset_value(FreedSpace::decode(payload, header.offset).hole_bytes()));
    case RecordKind::kNote:
      return put(IndexTable::kNotes, header.key, offset_value(header.offset));
    case RecordKind::kIndex:
    case RecordKind::kCommit:
      return;
  }
}

void Archive::rebuild_index() {
  std::vector<RecordHeader> records;
  FreedSpace freed;
  Scratch<uint8_t> scratch;
  scan_records(*file_, commit_.end, [&](const RecordHeader& header) {
    records.push_back(header);
    if (header.kind != RecordKind::kFree || (commit_.features & kFreedSpaceFeature) == 0) return;
    survives_damage(
        [&] { freed = FreedSpace::decode(read_payload(*file_, header, scratch), header.offset); });
  });
  Index old = std::exchange(index_, Index());
  uint64_t removals = freed.removals;
  uint64_t expected_offset = kFirstRecordOffset;
  uint64_t last_break = 0;
  for (const RecordHeader& header : records) {
    if (freed.contains(header.offset)) continue;
    if (!freed.covers({.begin = expected_offset, .end = header.offset})) last_break = header.offset;
    expected_offset = header.end();
    if (header.kind == RecordKind::kRemoval) ++removals;
    const bool is_session = header.kind == RecordKind::kSession;
    const bool needs_payload = is_session || header.kind == RecordKind::kSegment ||
                               header.kind == RecordKind::kProfile ||
                               header.kind == RecordKind::kFree;
    const bool sound = survives_damage(
        [&] { enter(header, needs_payload ? read_payload(*file_, header, scratch) : ByteView()); });
    if (sound || !is_session) continue;
    // The session stays, as a damaged one, under its own name if the old index still has that.
    const IndexKey key(IndexTable::kSessions, header.key);
    std::string name = "unnamed-" + to_hex(header.key);
    survives_damage([&] {
      if (const std::optional<std::string> value = old.find(key)) name = entry_from(*value).name;
    });
    index_.put(key, offset_value(header.offset, name));
  }
  if (freeing_after(commit_.end)) {
    open_index();
    throw FreedError(path());
  }
  if (expected_offset != commit_.end) last_break = commit_.end;
  uint64_t sessions = 0;
  index_.for_each([&](const IndexKey&, const std::string&) { ++sessions; }, IndexTable::kSessions);
  health_.index_rebuilt = true;
  health_.records_lost = sessions != commit_.sessions || removals != commit_.removals;
  doubtful_before_ = removals == commit_.removals ? 0 : last_break;
}

template <class Work>
auto Archive::with_index(const Work& work) {
  const std::scoped_lock lock(index_mutex_);
  while (true) {
    try {
      return work();
    } catch (const FreedError&) {
      // The live records have not moved, so the newest index leads to them too.
      const std::optional<Freeing> freeing = freeing_after(commit_.end);
      if (!freeing) throw;
      commit_ = freeing->commit;
      open_index();
    } catch (const Error&) {
      if (!index_.is_damaged() || !rebuilds_on_damage_) throw;
      rebuild_index();
    }
  }
}

void Archive::check_index() {
  // Unlike for_each, first_from keeps the nodes, which the work that follows a check will look up.
  with_index([&] {
    for (std::optional<IndexEntry> entry = index_.first_from({}); entry;) {
      IndexKey next = entry->key;
      auto byte = next.bytes.rbegin();
      while (byte != next.bytes.rend() && ++*byte == 0) ++byte;
      entry = byte != next.bytes.rend() ? index_.first_from(next) : std::nullopt;
    }
  });
}

std::optional<std::string> Archive::look_up(IndexTable table, Digest key) {
  return with_index([&] { return index_.find({table, key}); });
}

std::vector<Digest> Archive::profiles() {
  std::vector<Digest> ids;
  with_index([&] {
    ids.clear();
    index_.for_each([&](const IndexKey& key, const std::string&) { ids.push_back(key.digest()); },
                    IndexTable::kProfiles);
  });
  return ids;
}

std::vector<RecordHeader> Archive::notes() {
  std::vector<Digest> keys;
  with_index([&] {
    keys.clear();
    index_.for_each([&](const IndexKey& key, const std::string&) { keys.push_back(key.digest()); },
                    IndexTable::kNotes);
  });
  std::vector<RecordHeader> headers;
  for (const Digest key : keys) {
    survives_damage([&] {
      if (const auto header = find_record(IndexTable::kNotes, RecordKind::kNote, key))
        headers.push_back(*header);
    });
  }
  return headers;
}

std::vector<SessionEntry> Archive::sessions() {
  std::vector<SessionEntry> entries;
  with_index([&] {
    entries.clear();
    index_.for_each(
        [&](const IndexKey&, const std::string& value) { entries.push_back(entry_from(value)); },
        IndexTable::kSessions);
  });
  std::ranges::sort(entries, {}, &SessionEntry::name);
  return entries;
}

std::optional<SessionEntry> Archive::find_session(Digest key) {
  const std::optional<std::string> value = look_up(IndexTable::kSessions, key);
  if (!value) return std::nullopt;
  return entry_from(*value);
}

SessionEntry Archive::require_session(std::string_view name) {
  if (std::optional<SessionEntry> entry = find_session(name)) return std::move(*entry);
  if (health_.commits_lost || health_.records_lost) {
    fail(ErrorKind::kCorrupt, "{} is damaged, and what is left has no session named '{}'",
         path().string(), name);
  }
  fail(ErrorKind::kInvalidArgument, Remedy::kListSessions, "{} has no session named '{}'",
       path().string(), name);
}

ByteView Archive::session_payload(const SessionEntry& entry, Scratch<uint8_t>& scratch) {
  if (entry.offset < doubtful_before_) {
    fail(ErrorKind::kCorrupt, "a lost record may have replaced or removed it");
  }
  const std::optional<RecordHeader> header = read_record_header(*file_, entry.offset, end_);
  if (!header || header->kind != RecordKind::kSession || header->key != session_key(entry.name)) {
    check_not_freed(entry.offset);
    fail(ErrorKind::kCorrupt, "its record at byte {} is unreadable", entry.offset);
  }
  return read_record(*header, scratch);
}

SessionInfo Archive::read_info(const SessionEntry& entry) {
  Scratch<uint8_t> scratch;
  SessionInfo info = decode_session_info(session_payload(entry, scratch));
  if (info.name != entry.name) fail(ErrorKind::kCorrupt, "its record has another name");
  return info;
}

Session Archive::read_session(const SessionEntry& entry) {
  Scratch<uint8_t> scratch;
  Session session = decode_session(session_payload(entry, scratch));
  if (session.info.name != entry.name) fail(ErrorKind::kCorrupt, "its record has another name");
  if ((features_of(session) & ~features_) != 0)
    fail(ErrorKind::kCorrupt, "it needs a feature that the archive does not declare");
  check_session_limit(session.info);
  return session;
}

void Archive::check_session_limit(const SessionInfo& info) const {
  if (info.source_bytes > session_limit_bytes_) {
    fail(ErrorKind::kUnsupported, Remedy::kRaiseSessionLimit,
         "'{}' has {} bytes, past the limit of {}", info.name, info.source_bytes,
         session_limit_bytes_);
  }
}

std::optional<RecordHeader> Archive::find_record(IndexTable table, RecordKind kind, Digest key) {
  const std::optional<std::string> value = look_up(table, key);
  const std::optional<RecordHeader> header =
      value ? read_record_header(*file_, entry_from(*value).offset, end_) : std::nullopt;
  if (header && header->kind == kind && header->key == key) return header;
  if (value) check_not_freed(entry_from(*value).offset);
  // A key can be missing for that reason only from a later index, and many sessions have no use.
  if (!value && end_ != opened_end_ && table != IndexTable::kUses && table != IndexTable::kNotes)
    check_not_freed(std::nullopt);
  return std::nullopt;
}

Use Archive::read_use(std::string_view name) try {
  Use use;
  if (const auto header = find_record(IndexTable::kUses, RecordKind::kUse, session_key(name))) {
    Scratch<uint8_t> scratch;
    survives_damage([&] { use = decode_use(read_record(*header, scratch)); });
  }
  return use;
} catch (const FreedError&) {
  return {};  // A count of uses is not worth starting again for.
}

ByteView Archive::hashed_payload(const std::optional<RecordHeader>& header, std::string_view what,
                                 Scratch<uint8_t>& scratch) const {
  if (!header) fail(ErrorKind::kCorrupt, "the record of a {} is missing or unreadable", what);
  const ByteView payload = read_record(*header, scratch);
  if (!digest_matches(digest_of(payload), header->key))
    fail(ErrorKind::kCorrupt, "the {} at byte {} does not match its id", what, header->offset);
  return payload;
}

std::shared_ptr<const Segment> Archive::read_segment(Digest id) {
  if (const auto cached = segments_.find(id); cached != segments_.end()) return cached->second;
  Scratch<uint8_t> scratch;
  const ByteView payload = hashed_payload(
      find_record(IndexTable::kSegments, RecordKind::kSegment, id), "segment", scratch);
  if (segments_.size() >= kMostCachedSegments) segments_.clear();
  return segments_[id] = std::make_shared<const Segment>(decode_segment(payload));
}

std::optional<RecordHeader> Archive::find_profile(Digest id) {
  return find_record(IndexTable::kProfiles, RecordKind::kProfile, id);
}

Profile Archive::read_profile(Digest id) {
  Scratch<uint8_t> scratch;
  Profile profile = decode_profile(hashed_payload(find_profile(id), "profile", scratch));
  if ((features_of(profile) & ~features_) != 0)
    fail(ErrorKind::kCorrupt, "a profile has a wide basis, which the archive does not declare");
  return profile;
}

std::optional<RecordHeader> Archive::find_block(Digest id) {
  return find_record(IndexTable::kBlocks, RecordKind::kBlock, id);
}

ByteView Archive::read_block(Digest id, Scratch<uint8_t>& scratch) {
  const std::optional<RecordHeader> header = find_block(id);
  if (!header) fail(ErrorKind::kCorrupt, "the record of a block is missing or unreadable");
  return read_record(*header, scratch);
}

}  // namespace kvtrie
