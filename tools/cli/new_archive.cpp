#include "tools/cli/new_archive.h"

#include "format/rewrite.h"
#include "format/verify.h"
#include "tools/cli/names.h"

namespace kvtrie {

std::unique_ptr<ArchiveWriter> build_archive(Archive& from, std::span<const SessionEntry> sessions,
                                             const std::string& path, Context& context) {
  std::unique_ptr<ArchiveWriter> to = context.draft(path);
  context.progress().begin("copying and verifying", source_bytes_of(from, sessions));
  try {
    rewrite(from, sessions, *to, context.workers());
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    std::vector<std::string> names;
    for (const DamagedSession& damaged :
         find_damaged(from, context.workers(), sessions, VerifyDepth::kContent))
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

uint64_t write_archive(Archive& from, std::span<const SessionEntry> sessions,
                       const std::string& path, bool force, Context& context) {
  const std::unique_ptr<ArchiveWriter> to = build_archive(from, sessions, path, context);
  // A writer of the file that is replaced must finish first, or its commit would vanish.
  std::unique_ptr<File> replaced;
  if (force && context.files().status(path)) {
    replaced = context.files().open(path, Access::kRead);
    replaced->lock(true);
  }
  if (!to->publish(force)) refuse_existing(path);
  return to->size_bytes();
}

}  // namespace kvtrie
