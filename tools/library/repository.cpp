#include "tools/library/repository.h"

#include "tools/library/serving_record.h"

namespace kvtrie {

namespace {

namespace fs = std::filesystem;

constexpr std::array kFindings{&Health::slot_damaged, &Health::commits_lost, &Health::index_rebuilt,
                               &Health::records_lost};

void add_findings(const Health& found, Health& all) {
  for (bool Health::* const finding : kFindings) all.*finding = all.*finding || found.*finding;
}

}  // namespace

template <class Opened>
std::shared_ptr<Opened> Repository::adopt(std::unique_ptr<Opened> archive) {
  archive->set_session_limit(options_.session_limit_bytes);
  archive->keep_profiles_in(options_.profiles.get());
  // Damage may be found at any time while the archive is open, so it is collected at the end.
  const auto close = [health = health_, profiles = options_.profiles](Opened* closed) {
    const std::unique_ptr<Opened> owner(closed);
    add_findings(closed->health(), *health);
  };
  return {archive.release(), close};
}

Repository::Repository(fs::path path, Runtime& runtime, RepositoryOptions options)
    : path_(std::move(path)), runtime_(runtime), options_(std::move(options)) {}

Repository::Repository(std::unique_ptr<File> file, Runtime& runtime, RepositoryOptions options)
    : Repository(file->path(), runtime, std::move(options)) {
  is_fixed_ = true;
  reader_ = adopt(std::make_unique<Archive>(std::move(file)));
}

std::shared_ptr<Archive> Repository::snapshot() {
  if (is_fixed_) return reader_;
  // A commit that was under way when the reader was opened need not change the file's status again,
  // so a reader is kept only if it reached to the end of the file.
  if (reader_ && reader_->size_bytes() == reader_status_.size_bytes &&
      files().status(path_) == reader_status_)
    return reader_;
  release();
  std::unique_ptr<File> file = files().open(path_, Access::kRead);
  reader_status_ = file->status();
  return reader_ = adopt(std::make_unique<Archive>(std::move(file)));
}

void Repository::release() {
  if (!is_fixed_) reader_.reset();
}

fs::path Repository::real_path() const {
  std::error_code ignored;
  if (!fs::is_symlink(path_, ignored)) return path_;
  // A link may name an archive that has yet to be made.
  return fs::weakly_canonical(path_.parent_path() / fs::read_symlink(path_));
}

void Repository::require_writable() const {
  if (is_fixed_) {
    fail(ErrorKind::kUnsupported, "{} can only be read; change a local copy, and upload that",
         path_.string());
  }
}

std::shared_ptr<ArchiveWriter> Repository::open_writer(const ArchiveWriter::Options& options) {
  require_writable();
  release();
  return adopt(ArchiveWriter::open(exists() ? path_ : real_path(), options, files()));
}

std::shared_ptr<ArchiveWriter> Repository::lock(bool create) {
  return open_writer({.create = create, .on_wait = options_.on_wait});
}

std::shared_ptr<ArchiveWriter> Repository::try_lock(bool create) {
  struct Busy : std::exception {};
  try {
    return open_writer({.create = create, .on_wait = [] { throw Busy(); }});
  } catch (const Busy&) {
    return nullptr;
  }
}

std::unique_ptr<ArchiveWriter> Repository::draft(const fs::path& path) const {
  std::unique_ptr<ArchiveWriter> writer = ArchiveWriter::draft(path, files());
  writer->set_session_limit(options_.session_limit_bytes);
  return writer;
}

void Repository::report_health() {
  Health health = *health_;
  if (reader_) add_findings(reader_->health(), health);
  for (bool Health::* const finding : kFindings)
    health.*finding = health.*finding && !(reported_.*finding);
  add_findings(health, reported_);
  const std::string name = path_.string();
  if (health.commits_lost) {
    notices().warn(
        fmt::format(
            "{} is cut short or has lost its header, and was read as of its last whole commit",
            name),
        Remedy::kRepair);
  }
  if (health.slot_damaged)
    notices().warn(fmt::format("a commit slot of {} was damaged; the next write mends it", name));
  if (!health.index_rebuilt) return;
  notices().warn(
      fmt::format("the index of {} was damaged and had to be rebuilt{}", name,
                  health.records_lost ? ", and records are lost"
                                      : "; no session is lost, and compacting keeps the new one"),
      health.records_lost ? Remedy::kRepair : Remedy::kNone);
}

StoredSession Repository::session(const std::string& name, const ModelSpec& model) {
  return retry_if_freed([&] {
    StoredSession found{.archive = snapshot()};
    const SessionEntry entry = found.archive->require_session(name);
    found.session =
        naming_damage("'" + name + "'", [&] { return found.archive->read_session(entry); });
    model.check_same(found.session.info);
    return found;
  });
}

std::vector<std::string> Repository::remove(Names names) {
  const std::shared_ptr<ArchiveWriter> archive = lock(false);
  return names.empty() ? std::vector<std::string>() : remove_from(*archive, names);
}

std::vector<std::string> Repository::remove_from(ArchiveWriter& archive, Names names) {
  std::vector<std::string> removed;
  archive.transact([&] {
    removed.clear();
    SessionWriter writer(archive, runtime_);
    for (const SessionEntry& entry :
         names.empty() ? std::vector<SessionEntry>() : select_sessions(archive, names, true)) {
      writer.remove(entry.name);
      removed.push_back(entry.name);
    }
    record_removal(archive, removed);
  });
  return removed;
}

void Repository::note_use(const std::string& name) {
  Use& use = pending_uses_[name];
  use = {.count = use.count + 1, .last_s = now_s()};
}

void Repository::write_uses(ArchiveWriter& archive) const {
  for (const auto& [name, use] : pending_uses_) {
    if (archive.find_session(name))
      archive.put_use(name,
                      {.count = archive.read_use(name).count + use.count, .last_s = use.last_s});
  }
}

void Repository::try_to_commit_uses(ArchiveWriter& archive) try {
  if (pending_uses_.empty()) return;
  archive.transact([&] { write_uses(archive); });
  pending_uses_.clear();
} catch (const Error&) {
  return;  // The uses stay pending.
}

void Repository::commit_uses() try {
  if (pending_uses_.empty()) return;
  if (const std::shared_ptr<ArchiveWriter> archive = try_lock(false)) try_to_commit_uses(*archive);
} catch (const Error&) {
  return;  // The archive may well be read-only.
}

}  // namespace kvtrie
