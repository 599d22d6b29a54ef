#include "tools/cli/new_archive.h"

#include "format/compact/rewrite.h"
#include "format/session/verify.h"
#include "tools/cli/names.h"

namespace kvtrie {

std::unique_ptr<ArchiveWriter> build_archive(Archive& from, std::span<const SessionEntry> sessions,
                                             const std::string& path, Context& context,
                                             const Recoding* recoding) {
  std::unique_ptr<ArchiveWriter> to = context.draft(path);
  context.progress().begin("copying and verifying", source_bytes_of(from, sessions));
  try {
    rewrite(from, sessions, *to, context.runtime(), recoding);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    std::vector<std::string> names;
    for (const DamagedSession& damaged :
         find_damaged(from, context.runtime(), sessions, VerifyDepth::kContent))
      names.push_back(damaged.name);
    if (names.empty()) throw;
    fail(ErrorKind::kCorrupt,
         "{} {} damaged, so nothing was written; pack the originals again, remove them, or run "
         "`kvtrie repair`",
         list_names(names), names.size() == 1 ? "is" : "are");
  }
  context.progress().end();
  return to;
}

std::vector<SessionInfo> uncut_sessions(Archive& archive, std::span<const SessionEntry> sessions,
                                        Context& context) {
  std::vector<SessionInfo> uncut;
  for (const Session& session : sessions_with_unused_rows(archive, sessions)) {
    if (lacks_model(context.runtime(), session.info)) uncut.push_back(session.info);
  }
  return uncut;
}

void warn_of_uncut(Archive& archive, Context& context) {
  const std::vector<SessionInfo> uncut = uncut_sessions(archive, archive.sessions(), context);
  if (uncut.empty()) return;
  context.warn(fmt::format(
      "tokens and rows of removed sessions stay in the blocks of '{}'; `kvtrie compact --model` "
      "cuts them away, given {}",
      uncut.front().name, uncut.front().identity.describe()));
}

void OutputArchive::declare(Options& options) {
  options.value(
      "output,o", "OUT", [this](const std::string& path) { path_ = path; }, "the new archive");
  options.flag("force,f", force_, "overwrite it");
  model_.declare(options);
}

Archive& OutputArchive::open_source(const std::string& source, Context& context) {
  if (path_.empty())
    fail(ErrorKind::kInvalidArgument, "this command needs -o OUT, the archive to write");
  model_.load(context);
  Archive& archive = context.read(source);
  check_output(context, archive, path_, force_);
  return archive;
}

uint64_t OutputArchive::write(Archive& from, std::span<const SessionEntry> sessions,
                              Context& context) const {
  const std::unique_ptr<ArchiveWriter> to = build_archive(from, sessions, path_, context);
  warn_of_uncut(*to, context);
  // A writer of the file that is replaced must finish first, or its commit would vanish.
  std::unique_ptr<File> replaced;
  if (force_ && context.files().status(path_)) {
    replaced = context.files().open(path_, Access::kWrite);  // NFS locks no other
    replaced->lock(true);
  }
  if (!to->publish(force_)) refuse_existing(path_);
  return to->size_bytes();
}

}  // namespace kvtrie
