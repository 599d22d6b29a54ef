#include <algorithm>

#include "format/compact/graft.h"
#include "format/session/array_writer.h"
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

// Waits for the file's writer, and keeps others away. NFS locks
// only files that are open for writing, and a file that cannot be opened so has no writer of ours.
std::unique_ptr<File> lock_if_writable(FileSystem& files, const fs::path& path) {
  std::unique_ptr<File> file;
  try {
    file = files.open(path, Access::kWrite);
  } catch (const Error&) {
    return nullptr;
  }
  file->lock(true);
  return file;
}

// A long copy might lose every race with a writer that evicts. So after two, it keeps writers
// waiting.
template <class Work>
CopyReport copy_steadily(Repository& source, const Work& work) {
  constexpr int kUnlockedAttempts = 2;
  std::unique_ptr<File> lock;
  int attempts = 0;
  return retry_if_freed([&] {
    if (attempts++ == kUnlockedAttempts) lock = lock_if_writable(source.files(), source.path());
    return work();
  });
}

CopyReport write_new_archive(Repository& repository, Archive& from,
                             std::span<const SessionEntry> sessions, const fs::path& path,
                             bool overwrite) {
  const std::unique_ptr<ArchiveWriter> draft = copy_to_draft(repository, from, sessions, path);
  CopyReport report{.archive_bytes = draft->size_bytes(), .bytes_added = draft->size_bytes()};
  for (const SessionEntry& entry : sessions) report.sessions.push_back(from.read_info(entry));
  // A writer of the file that is replaced must finish first, or its commit would vanish.
  const std::unique_ptr<File> replaced =
      overwrite ? lock_if_writable(repository.files(), path) : nullptr;
  if (!draft->publish(overwrite)) refuse_existing(path);
  return report;
}

// How the target of a copy stands to one of the sessions.
struct Counterpart {
  enum class Kind : uint8_t { kMissing, kSame, kSameButDamaged, kOther };

  Kind kind = Kind::kMissing;
  SessionInfo info;  // These two are the target's.
  Use use;
};

// Equal states that are coded in different ways give different digests.
bool differs_only_in_coding(Archive& from, const std::string& name, const Session& there,
                            ArchiveWriter& target, Runtime& runtime) {
  const Session ours = from.read_session(from.require_session(name));
  if (!may_differ_only_in_coding(ours, there)) return false;
  const std::unique_ptr<File> file = target.file_system().create(target.path());
  file->allocate(ours.info.source_bytes);
  SessionReader reader(from, runtime);
  for (size_t a = 0; a < ours.layout.arrays.size(); ++a) {
    reader.read_array(ours, a, ours.layout.arrays[a].offset, *file);
    if (!has_array_of(there, a, *file)) return false;
  }
  return true;
}

Counterpart counterpart_of(Archive& from, const SessionInfo& info, ArchiveWriter& target,
                           Runtime& runtime, SessionReader& reader, bool replace) {
  using Kind = Counterpart::Kind;
  const std::optional<SessionEntry> entry = target.find_session(info.name);
  Session there;
  if (!entry || !survives_damage([&] { there = target.read_session(*entry); })) return {};
  const bool has_same_bytes = there.info.codec == info.codec &&
                              (there.info.digest == info.digest ||
                               differs_only_in_coding(from, info.name, there, target, runtime));
  const bool has_other_model = info.identity.is_known() && there.info.identity.is_known() &&
                               !info.identity.is_same_model(there.info.identity);
  if (has_same_bytes && !has_other_model) {
    const bool is_sound = survives_damage([&] { reader.verify_quickly(there); });
    return {.kind = is_sound ? Kind::kSame : Kind::kSameButDamaged,
            .info = there.info,
            .use = target.read_use(info.name)};
  }
  if (replace) return {.kind = Kind::kOther};
  if (has_same_bytes) {
    fail(ErrorKind::kModelMismatch, Remedy::kReplaceCopy, "{} has '{}' as made by {}, not {}",
         target.path().string(), info.name, there.info.identity.describe(),
         info.identity.describe());
  }
  if (there.info.codec != info.codec) {
    fail(ErrorKind::kInvalidArgument, Remedy::kReplaceCopy,
         "{} already has a session '{}', stored {}, and the one to copy is stored {}",
         target.path().string(), info.name, traits(there.info.codec).manner,
         traits(info.codec).manner);
  }
  fail(ErrorKind::kInvalidArgument, Remedy::kReplaceCopy,
       "{} already has a session '{}' with other bytes", target.path().string(), info.name);
}

// Returns the target's record of a session, completed by the source's. It keeps any doubt that
// either has of the rows.
SessionInfo completed(SessionInfo info, const SessionInfo& source) {
  info.labels.insert(source.labels.begin(), source.labels.end());
  if (!info.identity.is_known() && source.identity.is_known()) info.identity = source.identity;
  if (source.origin > Origin::kImported) info.origin = std::max(source.origin, info.origin);
  return info;
}

// Updates a session that has the same bytes in both archives.
void merge_copies(const SessionInfo& info, Use use, const Counterpart& there, bool replace,
                  ArchiveWriter& target, SessionWriter& writer) {
  Session session = target.read_session(target.require_session(info.name));
  SessionInfo merged = completed(there.info, info);
  if (replace) std::tie(merged.labels, merged.origin) = std::tie(info.labels, info.origin);
  if (std::exchange(session.info, merged) != merged) writer.put(session);
  use = merged_use(use, there.use);
  if (use.count > target.read_use(info.name).count) target.put_use(info.name, use);
}

}  // namespace

CopyReport Repository::copy_to(Names names, const fs::path& path, bool overwrite) {
  try {
    check_output(files(), read(), path, overwrite);
  } catch (const RemediableError&) {
    if (!files().status(path) || !has_archive_magic(*files().open(path, Access::kRead))) throw;
    fail(ErrorKind::kInvalidArgument, Remedy::kCopyInto,
         "{} exists, and is an archive whose sessions overwriting would lose", path.string());
  }
  return copy_steadily(*this, [&] {
    Archive& archive = read();
    return write_new_archive(*this, archive, sessions_to_copy(archive, names, runtime_), path,
                             overwrite);
  });
}

CopyReport Repository::copy_into(Names names, Repository& target, bool replace) {
  return copy_steadily(*this, [&] { return copy_once_into(names, target, replace); });
}

CopyReport Repository::copy_once_into(Names names, Repository& target, bool replace) {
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
  std::vector<Counterpart> counterparts;
  SessionReader reader(*to, runtime_);
  for (const SessionEntry& entry : sessions) {
    if (!survives_damage([&] { report.sessions.push_back(from->read_info(entry)); }))
      refuse_damaged({entry.name});
    counterparts.push_back(
        counterpart_of(*from, report.sessions.back(), *to, runtime_, reader, replace));
    if (counterparts.back().kind != Counterpart::Kind::kSame) missing.push_back(entry);
  }
  // The rows of other sessions are trimmed away first, in an archive that never gets a name.
  const std::unique_ptr<ArchiveWriter> trimmed =
      copy_to_draft(*this, *from, missing, target.path());
  report.bytes_added = to->transact([&] {
    graft(*trimmed, *to, runtime_);
    copy_vocabularies(*from, sessions, *to);
    SessionWriter writer(*to, runtime_);
    for (size_t s = 0; s < sessions.size(); ++s) {
      const std::string& name = sessions[s].name;
      if (counterparts[s].kind == Counterpart::Kind::kOther) {
        // The sidecars of the session that was replaced would be wrong beside the new one.
        for (const SessionEntry& stale : sidecars_of(*to, name)) {
          if (!from->find_session(stale.name)) writer.remove(stale.name);
        }
      } else if (counterparts[s].kind != Counterpart::Kind::kMissing) {
        merge_copies(report.sessions[s], from->read_use(name), counterparts[s], replace, *to,
                     writer);
      }
    }
  });
  for (SessionInfo& info : report.sessions) info = to->read_info(to->require_session(info.name));
  report.were_present = sessions.size() - missing.size();
  report.archive_bytes = to->occupied_bytes();
  return report;
}

CopyReport Repository::repair(const fs::path& path, bool overwrite) {
  return copy_steadily(*this, [&] { return repair_once(path, overwrite); });
}

CopyReport Repository::repair_once(const fs::path& path, bool overwrite) {
  // The doubtful sessions that are accepted here must not be seen by later calls. So the reader is
  // not kept, and one that cannot be opened again accepts none.
  release();
  const std::shared_ptr<Archive> own_reader = snapshot();
  release();
  Archive& archive = *own_reader;
  check_output(files(), archive, path, overwrite);
  archive.check_index();
  if (!is_fixed_ && archive.accept_doubtful_sessions()) {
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
  if (archive.health().commits_lost || archive.health().records_lost)
    notices().warn(fmt::format(
        "{} is cut short or has lost records, so more sessions may be lost than can be named",
        path_.string()));
  // It would be no use to advise a repair now.
  reported_ = archive.health();

  return report;
}

}  // namespace kvtrie
