#include "tools/library/background_copy.h"

#include "format/compact/live_records.h"
#include "format/session/token_index.h"
#include "tools/library/serving_record.h"
#include "tools/library/verified_copy.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// The copy commits, and may pause, after this many bytes. That is under a second of a disk's time,
// and far more than the changed nodes of the index take.
constexpr uint64_t kStepBytes = uint64_t{64} << 20;

fs::path copy_path(const Repository& repository) { return repository.real_path() += ".compacting"; }

std::unique_ptr<ArchiveWriter> open_copy(const Repository& repository) {
  const fs::path path = copy_path(repository);
  const auto refuse = [&] {
    fail(ErrorKind::kIo, "another process is writing to {}", path.string());
  };
  std::unique_ptr<ArchiveWriter> copy =
      ArchiveWriter::open(path, {.on_wait = refuse}, repository.files());
  copy->set_session_limit(UINT64_MAX);
  return copy;
}

}  // namespace

BackgroundCopy::BackgroundCopy(Repository& repository) : repository_(repository) {
  // Sessions come last. A file that has some was cut off just before its end, and is out of date.
  bool is_usable = false;
  survives_damage([&] {
    copy_ = open_copy(repository);
    copy_->check_index();
    is_usable = copy_->sessions().empty() && !copy_->health().index_rebuilt;
  });
  if (is_usable) return;
  copy_.reset();
  discard(repository);
  copy_ = open_copy(repository);
}

std::optional<uint64_t> BackgroundCopy::leftover_bytes(const Repository& repository) {
  const std::optional<FileStatus> status = repository.files().status(copy_path(repository));
  return status ? std::optional(status->size_bytes) : std::nullopt;
}

void BackgroundCopy::discard(const Repository& repository) {
  if (leftover_bytes(repository)) repository.files().remove(copy_path(repository));
}

bool BackgroundCopy::advance(uint64_t limit_bytes, const std::function<bool()>& should_pause) {
  copy_->set_size_limit(limit_bytes);
  const bool is_level =
      retry_if_freed([&] { return copy_records(repository_.read(), should_pause); });
  repository_.release();
  const std::shared_ptr<ArchiveWriter> archive = is_level ? repository_.try_lock(false) : nullptr;
  if (!archive) return false;
  FileSystem& files = repository_.files();
  const std::optional<FileStatus> named = files.status(copy_->path());
  if (!named || !named->is_same_file(copy_->file().status()))
    fail(ErrorKind::kIo, "{} was removed before it was complete", copy_->path().string());
  copy_records(*archive, [] { return false; });
  copy_sessions(*archive);
  const fs::path path = repository_.real_path();
  copy_->copy_permissions_of(path);
  files.rename(copy_->path(), path);
  files.sync_name(path);
  return true;
}

bool BackgroundCopy::copy_records(Archive& from, const std::function<bool()>& should_pause) {
  const Footprint footprint =
      measure_footprint(from, sessions_to_retain(from), Granularity::kSegments);
  if (!footprint.unreadable.empty()) refuse_damaged(footprint.unreadable);
  const std::vector<RecordHeader> records =
      headers_of(from, find_live_records(from, footprint, Ownership(footprint)));
  Scratch<uint8_t> scratch;
  const auto is_copied = [&](const RecordHeader& record) {
    // The profile that is stored last is the archive's choice, so all are stored again, in order.
    if (record.kind == RecordKind::kProfile) return false;
    if (record.kind == RecordKind::kSegment)
      return survives_damage([&] { copy_->read_segment(record.key); });
    return checked_.contains(record.key) || (copy_->find_block(record.key) && survives_damage([&] {
                                               copy_->read_block(record.key, scratch);
                                             }));
  };
  for (std::span<const RecordHeader> rest = records; !rest.empty();) {
    size_t count = 0;
    copy_->transact([&] {
      const uint64_t end = copy_->size_bytes() + kStepBytes;
      for (count = 0; count < rest.size() && copy_->size_bytes() < end; ++count) {
        // A damaged block is left out, so its sessions stay damaged, and can still be healed.
        ByteView payload;
        if (!is_copied(rest[count]) &&
            survives_damage([&] { payload = from.read_record(rest[count], scratch); }))
          copy_->copy_record(rest[count], payload);
      }
    });
    for (const RecordHeader& record : rest.first(count)) {
      if (record.kind == RecordKind::kBlock && copy_->find_block(record.key))
        checked_.insert(record.key);
    }
    rest = rest.subspan(count);
    if (!rest.empty() && should_pause()) return false;
  }
  return true;
}

void BackgroundCopy::copy_sessions(Archive& from) {
  copy_->transact([&] {
    SessionReader reader(*copy_, repository_.runtime());
    TokenIndex tokens(*copy_, reader);
    for (const SessionEntry& entry : from.sessions()) {
      copy_->put_session(from.read_session(entry));
      if (const Use use = from.read_use(entry.name); use.count != 0)
        copy_->put_use(entry.name, use);
    }
    tokens.add_all(copy_->sessions());
    copy_vocabularies(from, from.sessions(), *copy_);
    copy_serving_record(from, *copy_);
  });
}

}  // namespace kvtrie
