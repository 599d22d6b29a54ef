#include <algorithm>

#include "format/os/file_names.h"
#include "format/session/token_index.h"
#include "format/trie/section_path.h"
#include "tools/library/repository.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

// Returns why the session is not that of the file, or nothing if it is.
std::string difference(Archive& archive, SessionReader& reader, const Runtime& runtime,
                       const SessionEntry& entry, const File& original) try {
  const Session session = archive.read_session(entry);
  if (lacks_model(runtime, session.info)) {
    reader.verify_quickly(session);
    return {};
  }
  return reader.equals(session, original) ? "" : "it differs from " + original.path().string();
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kCorrupt) throw;
  return error.what();
}

std::vector<DamagedSession> compare(Repository& repository, Archive& archive,
                                    std::span<const SessionEntry> sessions,
                                    const fs::path& against) {
  SessionReader reader(archive, repository.runtime());
  FileSystem& files = repository.files();
  std::vector<DamagedSession> failures;
  for (const SessionEntry& entry : sessions) {
    const fs::path path = original_of(against, entry.name);
    const bool is_missing =
        is_folder(against) &&
        (!is_safe_name(entry.name) || !is_literal_path(entry.name) || !files.status(path));
    std::string cause = is_missing ? fmt::format("{} has no such file", against.string())
                                   : difference(archive, reader, repository.runtime(), entry,
                                                *files.open(path, Access::kRead));
    if (!cause.empty()) failures.push_back({.name = entry.name, .cause = std::move(cause)});
  }
  return failures;
}

std::vector<SessionEntry> sessions_to_verify(Archive& archive, const VerifyPolicy& policy) {
  std::vector<SessionEntry> sessions = select_sessions(archive, policy.names, false);
  if (!policy.against || is_folder(*policy.against) || sessions.size() == 1) return sessions;
  if (!policy.names.empty())
    fail(ErrorKind::kInvalidArgument, "several sessions are compared with a folder, not a file");
  return {archive.require_session(policy.against->filename().string())};
}

// Replaces the report's damaged sessions, and adds to its sound ones.
void check_sessions(Repository& repository, Archive& archive,
                    std::span<const SessionEntry> sessions, const VerifyPolicy& policy,
                    VerifyReport& report) {
  Runtime& runtime = repository.runtime();
  report.damaged = policy.against ? compare(repository, archive, sessions, *policy.against)
                                  : find_damaged(archive, runtime, sessions, policy.depth);
  std::set<std::string> damaged;
  for (const DamagedSession& session : report.damaged) damaged.insert(session.name);
  for (const SessionEntry& entry : sessions) {
    if (damaged.contains(entry.name)) continue;
    std::string cause = damage_in([&] { report.sound.push_back(archive.read_info(entry)); });
    if (!cause.empty()) {
      report.damaged.push_back({.name = entry.name, .cause = std::move(cause)});
    } else if (policy.depth == VerifyDepth::kContent && lacks_model(runtime, report.sound.back())) {
      report.without_model.push_back(entry.name);
    }
  }
}

}  // namespace

fs::path original_of(const fs::path& against, const std::string& name) {
  return is_folder(against) ? against / name : against;
}

void VerifyReport::require_complete(const fs::path& archive, const Runtime& runtime) const {
  if (index_damaged || records_lost) {
    fail(ErrorKind::kCorrupt, Remedy::kRepair, "{} {}", archive.string(),
         records_lost ? "has lost records" : "has a damaged index, though no session is lost");
  }
  for (const SessionInfo& info : sound) {
    if (!without_model.empty() && info.name == without_model.front())
      runtime.models.require_model(info);
  }
}

VerifyReport Repository::verify(const VerifyPolicy& policy) {
  VerifyReport report;
  std::shared_ptr<Archive> archive;
  const auto open = [&] {
    release();  // Nothing that an earlier call has read may stand in for the file.
    archive = snapshot();
  };
  std::vector<SessionEntry> sessions = retry_if_freed([&] {
    open();
    if (policy.names.empty()) {
      archive->check_index();
      TokenIndex::check(*archive);
      report.index_damaged = !survives_damage([&] { archive->read_freed_space(); });
    }
    std::vector<SessionEntry> all = sessions_to_verify(*archive, policy);
    report.source_bytes = source_bytes_of(*archive, all);
    return all;
  });
  runtime_.progress.begin("verifying", report.source_bytes);
  // Sessions that are evicted meanwhile look damaged. They are sought again in the newest commit,
  // so that an eviction does not undo the work on the others.
  while (true) {
    if (!is_fixed_) archive->take_freed_records_for_damage();
    check_sessions(*this, *archive, sessions, policy, report);
    const Health& health = archive->health();
    report.index_damaged = report.index_damaged || health.index_rebuilt;
    report.records_lost = report.records_lost || health.commits_lost || health.records_lost;
    if (report.damaged.empty() || is_fixed_ || !archive->was_freed_since_opened()) break;
    open();
    sessions.clear();
    for (const DamagedSession& suspect : report.damaged) {
      const std::optional<SessionEntry> entry = archive->find_session(suspect.name);
      if (entry) sessions.push_back(*entry);
      if (!entry && (policy.against || !policy.names.empty())) throw FreedError(path_);
    }
  }
  runtime_.progress.end();
  release();
  return report;
}

}  // namespace kvtrie
