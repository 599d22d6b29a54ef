#include "tools/library/verified_copy.h"

#include "format/compact/rewrite.h"
#include "format/session/verify.h"

namespace kvtrie {

std::vector<std::string> try_copying(Archive& from, std::span<const SessionEntry> sessions,
                                     ArchiveWriter& to, Runtime& runtime,
                                     const Recoding* recoding) {
  std::vector<std::string> names;
  runtime.progress.begin("copying and verifying", source_bytes_of(from, sessions));
  try {
    rewrite(from, sessions, to, runtime, recoding);
    if (!from.notes().empty()) to.transact([&] { copy_vocabularies(from, sessions, to); });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    for (const DamagedSession& damaged :
         find_damaged(from, runtime, sessions, VerifyDepth::kContent))
      names.push_back(damaged.name);
    if (names.empty()) throw;
  }
  runtime.progress.end();
  return names;
}

void refuse_damaged(const std::vector<std::string>& names) {
  fail(ErrorKind::kCorrupt, Remedy::kHealOrRepair, "{} {} damaged, so nothing was written",
       list_names(names), names.size() == 1 ? "is" : "are");
}

std::vector<SessionInfo> uncut_sessions(Archive& archive, std::span<const SessionEntry> sessions,
                                        const Runtime& runtime) {
  std::vector<SessionInfo> uncut;
  for (const Session& session : sessions_with_unused_rows(archive, sessions)) {
    if (lacks_model(runtime, session.info)) uncut.push_back(session.info);
  }
  return uncut;
}

void warn_of_uncut(Archive& archive, Repository& repository) {
  const std::vector<SessionInfo> uncut =
      uncut_sessions(archive, archive.sessions(), repository.runtime());
  if (uncut.empty()) return;
  repository.notices().warn(
      fmt::format(
          "tokens and rows of removed sessions stay in the blocks of '{}' until {} cuts them away",
          uncut.front().name, uncut.front().identity.describe()),
      Remedy::kCompactWithModel);
}

}  // namespace kvtrie
