#include <algorithm>

#include "format/compact/graft.h"
#include "tools/library/repository.h"
#include "tools/library/verified_copy.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// Returns the named sessions and their sidecars, once it is sure that copying takes nothing else
// along. With no names it returns all, once it is sure that none is missing.
std::vector<SessionEntry> sessions_to_copy(Archive& archive, Names names, const Runtime& runtime) {
  if (names.empty()) archive.check_index();
  std::vector<SessionEntry> sessions = select_sessions(archive, names, true);
  if (names.empty()) {
    if (!archive.health().commits_lost && !archive.health().records_lost) return sessions;
    fail(ErrorKind::kCorrupt, Remedy::kRepair, "{} has lost records, which a copy would hide",
         archive.path().string());
  }
  survives_damage([&] {
    for (const SessionInfo& info : uncut_sessions(archive, sessions, runtime)) {
      fail(ErrorKind::kModelMismatch, Remedy::kGiveModel,
           "'{}' has blocks in common with other sessions, and only {} can cut their tokens away",
           info.name, info.identity.describe());
    }
  });
  return sessions;
}

std::unique_ptr<ArchiveWriter> copy_to_draft(Repository& repository, Archive& from,
                                             std::span<const SessionEntry> sessions,
                                             const fs::path& path) {
  std::unique_ptr<ArchiveWriter> draft = repository.draft(path);
  const std::vector<std::string> damaged =
      try_copying(from, sessions, *draft, repository.runtime());
  if (!damaged.empty()) refuse_damaged(damaged);
  warn_of_uncut(*draft, repository);
  return draft;
}

// A writer of the file that is replaced must finish first, or its commit would vanish. NFS locks
// only files that are open for writing, and a file that cannot be opened so has no writer of ours.
std::unique_ptr<File> lock_replaced(FileSystem& files, const fs::path& path) {
  std::unique_ptr<File> file;
  try {
    file = files.open(path, Access::kWrite);
  } catch (const Error&) {
    return nullptr;
  }
  file->lock(true);
  return file;
}

CopyReport write_new_archive(Repository& repository, Archive& from,
                             std::span<const SessionEntry> sessions, const fs::path& path,
                             bool overwrite) {
  const std::unique_ptr<ArchiveWriter> draft = copy_to_draft(repository, from, sessions, path);
  CopyReport report{.archive_bytes = draft->size_bytes(), .bytes_added = draft->size_bytes()};
  for (const SessionEntry& entry : sessions) report.sessions.push_back(from.read_info(entry));
  const std::unique_ptr<File> replaced =
      overwrite ? lock_replaced(repository.files(), path) : nullptr;
  if (!draft->publish(overwrite)) refuse_existing(path);
  return report;
}

enum class Presence : uint8_t { kMissing, kSame, kOther };

// A damaged copy counts as missing, so that copying heals it.
Presence presence_of(const SessionInfo& info, Archive& target, SessionReader& reader) {
  Presence presence = Presence::kMissing;
  survives_damage([&] {
    const std::optional<SessionEntry> entry = target.find_session(info.name);
    if (!entry) return;
    const Session there = target.read_session(*entry);
    const bool has_other_model = info.identity.is_known() && there.info.identity.is_known() &&
                                 !info.identity.is_same_model(there.info.identity);
    const bool is_same =
        there.info.codec == info.codec && there.info.digest == info.digest && !has_other_model;
    if (is_same) reader.verify_quickly(there);
    presence = is_same ? Presence::kSame : Presence::kOther;
  });
  return presence;
}

// What either copy of a session knows is kept, and its origin is the more doubtful of the two.
void merge_info(const SessionInfo& info, Archive& target, SessionWriter& writer) {
  Session session = target.read_session(target.require_session(info.name));
  const SessionInfo before = session.info;
  for (const auto& [key, value] : info.labels) session.info.labels[key] = value;
  if (!before.identity.is_known() && info.identity.is_known())
    session.info.identity = info.identity;
  if (info.origin > Origin::kImported) session.info.origin = std::max(info.origin, before.origin);
  if (session.info != before) writer.put(session);
}

}  // namespace

CopyReport Repository::copy_to(Names names, const fs::path& path, bool overwrite) {
  Archive& archive = read();
  try {
    check_output(files(), archive, path, overwrite);
  } catch (const RemediableError&) {
    if (!files().status(path) || !has_archive_magic(*files().open(path, Access::kRead))) throw;
    fail(ErrorKind::kInvalidArgument, Remedy::kCopyInto,
         "{} exists, and is an archive whose sessions overwriting would lose", path.string());
  }
  return write_new_archive(*this, archive, sessions_to_copy(archive, names, runtime_), path,
                           overwrite);
}

CopyReport Repository::copy_into(Names names, Repository& target, bool replace) {
  const std::shared_ptr<Archive> from = snapshot();
  const std::optional<FileStatus> status = target.files().status(target.path());
  if (status && status->is_same_file(from->file().status())) {
    fail(ErrorKind::kInvalidArgument, "{} is the archive itself; choose another to copy into",
         target.path().string());
  }
  const std::vector<SessionEntry> sessions = sessions_to_copy(*from, names, runtime_);
  const std::shared_ptr<ArchiveWriter> to = target.lock(true);
  CopyReport report;
  std::vector<SessionEntry> missing;
  std::vector<SessionInfo> present;
  SessionReader reader(*to, runtime_);
  for (const SessionEntry& entry : sessions) {
    if (!survives_damage([&] { report.sessions.push_back(from->read_info(entry)); }))
      refuse_damaged({entry.name});
    const Presence presence = presence_of(report.sessions.back(), *to, reader);
    if (presence == Presence::kOther && !replace) {
      fail(ErrorKind::kInvalidArgument, Remedy::kReplaceCopy,
           "{} already has a session '{}' with other bytes", target.path().string(), entry.name);
    }
    presence == Presence::kSame ? present.push_back(report.sessions.back())
                                : missing.push_back(entry);
  }
  // The rows of other sessions are trimmed away first, in an archive that never gets a name.
  const std::unique_ptr<ArchiveWriter> trimmed =
      copy_to_draft(*this, *from, missing, target.path());
  report.bytes_added = to->transact([&] {
    SessionWriter writer(*to, runtime_);
    for (const SessionEntry& entry : missing) {
      for (const SessionEntry& stale : sidecars_of(*to, entry.name)) {
        if (!from->find_session(stale.name)) writer.remove(stale.name);
      }
    }
    for (const SessionInfo& info : present) merge_info(info, *to, writer);
    graft(*trimmed, *to, runtime_);
  });
  report.were_present = present.size();
  report.archive_bytes = to->size_bytes();
  return report;
}

CopyReport Repository::repair(const fs::path& path, bool overwrite) {
  release();
  Archive& archive = read();
  check_output(files(), archive, path, overwrite);
  archive.check_index();
  if (archive.accept_doubtful_sessions()) {
    notices().warn(
        "a record of a removal or a replacement is lost, so an older session may have come back");
  }
  std::vector<SessionEntry> sessions = archive.sessions();
  runtime_.progress.begin("verifying", source_bytes_of(archive, sessions));
  std::vector<DamagedSession> lost =
      find_damaged(archive, runtime_, sessions, VerifyDepth::kContent);
  std::set<std::string_view> lost_names;
  for (const DamagedSession& damaged : lost) {
    lost_names.insert(damaged.name);
    notices().warn(fmt::format("'{}' is lost: {}", damaged.name, damaged.cause));
  }
  std::erase_if(sessions,
                [&](const SessionEntry& entry) { return lost_names.contains(entry.name); });
  CopyReport report = write_new_archive(*this, archive, sessions, path, overwrite);
  report.lost = std::move(lost);
  // Later calls must not read the doubtful sessions that were accepted here.
  release();
  return report;
}

}  // namespace kvtrie
