#include "format/container/archive_writer.h"

#include "codec/entropy/packed_bytes.h"

namespace kvtrie {
namespace {

constexpr size_t kIndexRecordBytes = size_t{1} << 20;
constexpr uint64_t kWriteBehindBytes = uint64_t{2} << 20;

std::unique_ptr<File> with_header(std::unique_ptr<File> file) {
  write_empty_header(*file);
  file->lock(true);
  return file;
}

}  // namespace

std::unique_ptr<ArchiveWriter> ArchiveWriter::open(const std::filesystem::path& path,
                                                   const Options& options, FileSystem& system) {
  while (true) {
    if (options.create && !system.status(path)) {
      std::unique_ptr<File> file = with_header(system.create(path));
      file->sync();
      auto writer = std::unique_ptr<ArchiveWriter>(new ArchiveWriter(std::move(file), system));
      writer->remove_if_unused_ = writer->file_->publish(false);
      if (writer->remove_if_unused_) return writer;
    }
    std::unique_ptr<File> file = system.open(path, Access::kWrite);
    if (!file->lock(false)) {
      if (options.on_wait) options.on_wait();
      file->lock(true);
    }
    // While this waited, a compaction may have put another file in that one's place.
    const std::optional<FileStatus> named = system.status(path);
    if (!named || !named->is_same_file(file->status())) continue;
    auto writer = std::unique_ptr<ArchiveWriter>(new ArchiveWriter(std::move(file), system));
    if (writer->health().commits_lost) {
      fail(ErrorKind::kCorrupt, Remedy::kRepair, "{} is cut short or has lost its header",
           path.string());
    }
    return writer;
  }
}

std::unique_ptr<ArchiveWriter> ArchiveWriter::draft(const std::filesystem::path& path,
                                                    FileSystem& system) {
  return draft(system.create(path), system);
}

std::unique_ptr<ArchiveWriter> ArchiveWriter::draft(std::unique_ptr<File> empty,
                                                    FileSystem& system) {
  auto writer =
      std::unique_ptr<ArchiveWriter>(new ArchiveWriter(with_header(std::move(empty)), system));
  writer->is_draft_ = true;
  return writer;
}

ArchiveWriter::ArchiveWriter(std::unique_ptr<File> file, FileSystem& system)
    : Archive(std::move(file)), system_(system) {
  holds_lock_ = true;
}

ArchiveWriter::~ArchiveWriter() {
  try {
    if (remove_if_unused_) system_.remove(path());
  } catch (const Error&) {
    return;  // an empty archive is left, which is whole
  }
}

bool ArchiveWriter::publish(bool replace) {
  if (!file_->publish(replace)) return false;
  is_draft_ = false;
  system_.sync_name(path());
  return true;
}

uint64_t ArchiveWriter::transact(const std::function<void()>& change) {
  try {
    return attempt(change);
  } catch (const Error&) {
    const bool index_at_fault = index_.is_damaged();
    roll_back();
    if (!index_at_fault) throw;
  } catch (...) {
    roll_back();
    throw;
  }
  try {
    rebuild_index();
    return attempt(change);
  } catch (...) {
    roll_back();
    throw;
  }
}

uint64_t ArchiveWriter::attempt(const std::function<void()>& change) {
  if (slots_touched_)
    fail(ErrorKind::kIo, "an earlier write to {} failed; open it again", path().string());
  // A new index would hide that loss for good.
  if (health().records_lost) {
    fail(ErrorKind::kCorrupt, Remedy::kRepair, "{} has lost its index and some records",
         path().string());
  }
  rebuilds_on_damage_ = false;
  was_full_ = has_new_quick_block_ = false;
  pending_ = commit_;
  const uint64_t size_before = remove_if_unused_ ? 0 : commit_.end;
  if (file_->size() > commit_.end) file_->truncate(commit_.end);  // what a killed writer left
  change();
  if (index_.is_damaged()) fail(ErrorKind::kCorrupt, "the index of {} is damaged", path().string());
  commit();
  claimed_.clear();
  rebuilds_on_damage_ = true;
  return commit_.end - size_before;
}

void ArchiveWriter::append(RecordKind kind, Digest key, ByteView payload) {
  // The writer's own limits leave room for all but a wide lossy block with extremely fine steps.
  if (payload.size() > kMaxPayloadBytes) {
    fail(ErrorKind::kUnsupported, "a record of {} bytes would be past the limit of {}",
         payload.size(), kMaxPayloadBytes);
  }
  const uint64_t size = kRecordHeaderBytes + payload.size();
  const uint64_t offset = end_.fetch_add(size);
  if (offset + size > limit_bytes_) {
    was_full_ = true;
    fail(ErrorKind::kUnsupported, "{} has reached its size limit", path().string());
  }
  write_record(*file_, offset, kind, key, payload);
  bytes_written_ += size;
  if (kind == RecordKind::kBlock && is_quick_block(payload)) has_new_quick_block_ = true;
  if ((offset + size) / kWriteBehindBytes != offset / kWriteBehindBytes) file_->start_sync();
  const std::scoped_lock lock(index_mutex_);
  // A profile may also come by `copy_record`.
  if (kind == RecordKind::kProfile)
    survives_damage([&] { features_ |= features_of(decode_profile(payload)); });
  enter({.kind = kind,
         .payload_bytes = static_cast<uint32_t>(payload.size()),
         .key = key,
         .checksum = 0,
         .offset = offset},
        payload);
}

bool ArchiveWriter::claim_block(Digest id) {
  const std::scoped_lock lock(index_mutex_);
  return claimed_.insert(id).second;
}

void ArchiveWriter::append_block(Digest id, ByteView coded) {
  append(RecordKind::kBlock, id, coded);
}

Digest ArchiveWriter::put_segment(const Segment& segment) {
  const Bytes payload = encode_segment(segment);
  const Digest id = digest_of(payload);
  if (!look_up(IndexTable::kSegments, id) || !survives_damage([&] { read_segment(id); })) {
    append(RecordKind::kSegment, id, payload);
  }
  return id;
}

void ArchiveWriter::put_profile(const Profile& profile) {
  const Bytes payload = encode_profile(profile);
  append(RecordKind::kProfile, digest_of(payload), payload);
}

void ArchiveWriter::put_session(const Session& session) {
  const Bytes payload = encode_session(session);
  if (decode_session(payload) != session) {
    fail(ErrorKind::kCorrupt, "the record of '{}' failed its check; nothing was stored",
         session.info.name);
  }
  const Use use = read_use(session.info.name);
  if (find_session(session.info.name)) remove_session(session.info.name);
  append(RecordKind::kSession, session_key(session.info.name), payload);
  ++pending_.sessions;
  features_ |= features_of(session);
  if (use.count != 0) put_use(session.info.name, use);
}

void ArchiveWriter::remove_session(std::string_view name) {
  require_session(name);
  append(RecordKind::kRemoval, session_key(name), {});
  --pending_.sessions;
  ++pending_.removals;
}

void ArchiveWriter::put_use(std::string_view name, Use use) {
  append(RecordKind::kUse, session_key(name), encode_use(use));
}

void ArchiveWriter::put_note(Digest key, ByteView content) {
  Bytes payload;
  ByteWriter out(payload);
  write_packed(content, out);
  append(RecordKind::kNote, key, payload);
}

uint64_t ArchiveWriter::flush_index() {
  Bytes nodes;
  const auto append_nodes = [&] {
    if (!nodes.empty()) append(RecordKind::kIndex, {}, nodes);
    nodes.clear();
  };
  const uint64_t root = index_.flush([&](const IndexNode& node) {
    if (nodes.size() >= kIndexRecordBytes) append_nodes();
    const uint64_t offset = end_ + kRecordHeaderBytes + nodes.size();
    write_index_node(node, offset, nodes);
    return offset;
  });
  append_nodes();
  return root;
}

// Spec, "Committing". Even with nothing new it syncs, since it vouches for a state that a killed
// writer may have left in the page cache alone.
void ArchiveWriter::commit() {
  if (end_ != commit_.end || index_.has_changes()) {
    pending_.index_root = flush_index();
    pending_.end = end_ + kRecordHeaderBytes + kCommitBytes;
    if (has_new_quick_block_) features_ |= kQuickFeature;
    pending_.features = features_;
    ++pending_.sequence;
    Bytes payload;
    ByteWriter out(payload);
    write_commit(pending_, out);
    append(RecordKind::kCommit, {}, payload);
  }
  file_->sync();
  if (!is_draft_) system_.sync_name(path());
  slots_touched_ = true;
  write_slots(pending_);
  slots_touched_ = false;
  commit_ = pending_;
  remove_if_unused_ = false;
}

// The commit slot that does not hold the last commit goes first, so a torn write never takes the
// only copy.
void ArchiveWriter::write_slots(const Commit& commit) {
  const size_t first = slots_[1] == commit_ ? 0 : 1;
  for (const size_t slot : {first, 1 - first}) {
    if (slots_[slot] == commit) continue;
    slots_[slot].reset();
    write_slot(*file_, slot, commit);
    file_->sync();
    slots_[slot] = commit;
  }
}

void ArchiveWriter::roll_back() noexcept {
  try {
    // A commit slot whose write failed is mended before the other is touched. If that fails too,
    // one may name the new records, so they stay.
    for (const bool failed : {true, false}) {
      for (const size_t slot : {0U, 1U}) {
        if (!slots_touched_ || slots_[slot] == commit_ || slots_[slot].has_value() == failed)
          continue;
        write_slot(*file_, slot, commit_);
        file_->sync();
        slots_[slot] = commit_;
      }
    }
    slots_touched_ = false;
    if (end_ != commit_.end) file_->truncate(commit_.end);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The first error is the one to report.
  }
  claimed_.clear();
  rebuilds_on_damage_ = true;
  reset();
}

}  // namespace kvtrie
