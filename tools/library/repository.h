#pragma once

// A Repository is an archive with all of kvtrie's policy around it. format/ knows how bytes are
// stored; this library decides what is stored, trusted and kept. The commands, the proxy and the
// C++ and Python APIs only translate their arguments into these calls, and word the results, so
// they cannot disagree. Where their defaults differ, those are values of a policy.
//
// Each job has a header with its policy and its report, and a source file with its methods:
//
//   ingest         turns files into sessions, and records their model and origin;
//   prefix_search  finds the longest prefix of a prompt that can be trusted;
//   retention      evicts, in the order of eviction.h, recodes and compacts;
//   thinning       removes the states that a conversation's later turns have superseded;
//   freeing        evicts and frees space in place, or leaves that to a background_copy;
//   copying        copies sessions into another archive, and repairs a damaged one;
//   conversations  groups sessions, and searches their text;
//   forgetting     removes conversations, and erases their bytes;
//   verification, inventory, labelling and file_export do what their names say.
//
// Nothing here knows of flags, HTTP or Python. Errors and Notices name a Remedy, which each front
// end words in its own terms. Every change is one commit, and the writer's lock is held only while
// it is made. One thread at a time may use a Repository.

#include "tools/library/copying.h"
#include "tools/library/file_export.h"
#include "tools/library/forgetting.h"
#include "tools/library/ingest.h"
#include "tools/library/inventory.h"
#include "tools/library/labelling.h"
#include "tools/library/output_files.h"
#include "tools/library/phrases.h"
#include "tools/library/prefix_search.h"
#include "tools/library/retention.h"
#include "tools/library/selection.h"
#include "tools/library/verification.h"

namespace kvtrie {

struct RepositoryOptions {
  FileSystem* files = &local_file_system();
  uint64_t session_limit_bytes = kDefaultSessionLimitBytes;
  Notices notices;
  // This is called before waiting for another writer. It may throw instead.
  std::function<void()> on_wait;
  // Repositories on several threads may share these, so that a profile is loaded only once.
  std::shared_ptr<LoadedProfiles> profiles = std::make_shared<LoadedProfiles>();
};

// A session, and the commit from which its rows must be read.
struct StoredSession {
  std::shared_ptr<Archive> archive;
  Session session;
};

class Repository {
 public:
  // Opens nothing yet. The first `add` creates the file.
  Repository(std::filesystem::path path, Runtime& runtime, RepositoryOptions options = {});
  // This archive can only be read.
  Repository(std::unique_ptr<File> file, Runtime& runtime, RepositoryOptions options = {});

  Repository(const Repository&) = delete;
  Repository& operator=(const Repository&) = delete;

  // Stores all the sessions, or none.
  IngestReport add(std::span<const NewSession> sessions, const IngestPolicy& policy);
  std::optional<FoundPrefix> find_prefix(const PrefixQuery& query);
  // Eviction spares sessions that are restored. This counts one such use, which is recorded by the
  // next `add`, `compact` or `commit_uses`.
  void note_use(const std::string& name);
  // Never waits or fails: while the archive is busy or read-only, the uses stay pending.
  void commit_uses();
  // Removes the sessions and their sidecars, and returns the names of all of those.
  std::vector<std::string> remove(Names names);

  Conversations conversations(const ConversationFilter& filter);
  ForgetReport forget(const ConversationFilter& filter);
  std::vector<SessionInfo> label(Names names, const Relabelling& change);

  CompactionReport plan_compaction(const RetentionPolicy& policy);
  CompactionReport compact(const RetentionPolicy& policy);

  // These take all sessions if there are no names, and only read this archive.
  CopyReport copy_to(Names names, const std::filesystem::path& path, bool overwrite);
  CopyReport copy_into(Names names, Repository& target, bool replace);
  // Writes a new archive of every session that still decodes.
  CopyReport repair(const std::filesystem::path& path, bool overwrite);

  VerifyReport verify(const VerifyPolicy& policy);
  ArchiveInventory inspect() {
    return retry_if_freed([&] { return take_inventory(read()); });
  }
  // Throws if the session is missing, or is recorded as another model's.
  StoredSession session(const std::string& name, const ModelSpec& model);

  // A caller that must do more under the same lock takes it first, and passes it in.
  std::shared_ptr<ArchiveWriter> lock(bool create);
  // Returns null if another writer has the lock.
  std::shared_ptr<ArchiveWriter> try_lock(bool create);
  IngestReport add(ArchiveWriter& archive, std::span<const NewSession> sessions,
                   const IngestPolicy& policy);
  // Evicts in one commit, and frees the space in place if the file system can. If it cannot, a
  // BackgroundCopy must follow.
  CompactionReport evict(ArchiveWriter& archive, const RetentionPolicy& policy);
  // Records the pending uses, unless that fails.
  void try_to_commit_uses(ArchiveWriter& archive);

  // Throws if the archive was given as a file that can only be read.
  void require_writable() const;
  bool exists() const { return is_fixed_ || files().status(path_); }
  // Both return the archive as of its last commit, whichever process made that, and throw if there
  // is no file. The reference is valid until the next call of any method.
  std::shared_ptr<Archive> snapshot();
  Archive& read() { return *snapshot(); }
  // Returns an empty archive that has no name until it is published as `path`.
  std::unique_ptr<ArchiveWriter> draft(const std::filesystem::path& path) const;
  // Closes the file, so that its space can be freed if another process replaces it.
  void release();
  // Warns of any damage that has been worked around, once for each kind.
  void report_health();

  const std::filesystem::path& path() const { return path_; }
  // A new file must take the place of a link's target, and not of the link.
  std::filesystem::path real_path() const;
  Runtime& runtime() const { return runtime_; }
  FileSystem& files() const { return *options_.files; }
  const Notices& notices() const { return options_.notices; }

 private:
  template <class Opened>
  std::shared_ptr<Opened> adopt(std::unique_ptr<Opened> archive);
  std::shared_ptr<ArchiveWriter> open_writer(const ArchiveWriter::Options& options);
  std::vector<std::string> remove_from(ArchiveWriter& archive, Names names);
  void write_uses(ArchiveWriter& archive) const;
  CompactionReport plan_freeing(Archive& archive, const RetentionPolicy& policy);
  CopyReport copy_once_into(Names names, Repository& target, bool replace);
  CopyReport repair_once(const std::filesystem::path& path, bool overwrite);

  std::filesystem::path path_;
  Runtime& runtime_;
  RepositoryOptions options_;
  // The archives that this opens report here, and may live for longer than it does.
  std::shared_ptr<Health> health_ = std::make_shared<Health>();
  bool is_fixed_ = false;  // The file was given, and has no path to be opened by.
  std::shared_ptr<Archive> reader_;
  FileStatus reader_status_;
  Health reported_;
  std::map<std::string, Use> pending_uses_;
};

}  // namespace kvtrie
