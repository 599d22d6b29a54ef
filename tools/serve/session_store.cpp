#include "tools/serve/session_store.h"

#include <thread>

#include "format/compact/rewrite.h"
#include "format/session/verify.h"
#include "tools/library/eviction.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kNamePrefix = "serve/";

// Shares of the size limit. The archive and its compacted copy must fit together.
constexpr double kLargestShare = 0.6;
constexpr double kNearlyFullShare = 0.55;
constexpr double kKeptShare = 0.37;
// A compaction that frees less of the archive is not worth its writes.
constexpr double kLeastFreedShare = 0.02;

// Sessions of the same tokens and cache types take each other's place.
std::string name_for(const Import& import) {
  const SessionInfo& info = import.info;
  uint64_t hash = checksum_of(bytes_of(import.tokens), info.identity.key());
  for (const Section& section : import.layout.sections) {
    if (section.sliding) continue;
    for (const Plane& plane : section.planes)
      hash = checksum_of(bytes_of(traits(plane.shape.type).name), hash);
  }
  // A doubtful state must not replace a trusted one.
  hash = checksum_of(bytes_of(std::array{static_cast<uint8_t>(info.origin)}), hash);
  return fmt::format("{}{:016x}", kNamePrefix, hash);
}

}  // namespace

bool SessionStore::trusts(const SessionInfo& info) const {
  const Origin most = options_.trust.value_or(
      options_.coding.codec == Codec::kLossy ? Origin::kContinued : Origin::kImported);
  return info.origin <= most && (!info.is_lossy() || most >= Origin::kContinued);
}

std::optional<Match> SessionStore::find(const ServerTraits& server, std::span<const Token> tokens,
                                        uint32_t least) {
  if (tokens.size() < least || !local_file_system().status(options_.path)) return std::nullopt;
  auto archive = std::make_unique<Archive>(options_.path);
  SessionReader reader(*archive, runtime_);
  std::optional<StoredState> best;
  uint32_t supplied = least - 1;
  const auto judge = [&](const Session& session, uint32_t common) -> uint32_t {
    if (common <= supplied) return common;  // which ends the search along this branch
    if (!is_llama_format(session.info.format) || !trusts(session.info) ||
        rejected_.contains(session.info.name))
      return 0;
    try {
      StoredState stored = StoredState::read(reader, session);
      check_convertible(stored, server.sample.body);
      // Some servers reuse a window only if it has two cells more than they need.
      const uint32_t count =
          stored.usable(common, server.model.window == 0 ? 0 : server.model.window + 2);
      if (count > supplied) std::tie(best, supplied) = std::pair(std::move(stored), count);
      return count;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
      counters_.warn(error.what());
      reject(session.info.name);
      return 0;
    }
  };
  TokenIndex(*archive, reader).longest_prefix(server.model.identity, tokens, judge);
  if (!best) return std::nullopt;
  return Match{.archive = std::move(archive), .stored = std::move(*best), .tokens = supplied};
}

void SessionStore::note_use(const std::string& name) {
  Use& use = uses_[name];
  use = {.count = use.count + 1, .last_s = now_s()};
}

std::unique_ptr<ArchiveWriter> SessionStore::open(std::chrono::milliseconds patience) const {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (bool taken = false;; taken = false) {
    const auto on_wait = [&] {
      taken = true;
      fail(ErrorKind::kIo, "another command is writing to {}", options_.path.string());
    };
    try {
      return ArchiveWriter::open(options_.path, {.on_wait = on_wait});
    } catch (const Error&) {
      if (!taken || std::chrono::steady_clock::now() >= deadline) throw;
    }
    runtime_.progress.check_cancelled();
    std::this_thread::sleep_for(20ms);
  }
}

std::string SessionStore::add(ArchiveWriter& archive, const Source& file, Import import,
                              const ModelIdentity& model) {
  SessionInfo& info = import.info;
  const Rotation recorded = std::exchange(info.identity, model).rotation;
  if (recorded != Rotation::kUnknown) info.identity.rotation = recorded;
  info.name = name_for(import);
  info.modified_ns = now_ns();
  info.stored_s = now_s();
  info.labels = options_.labels;
  if (is_bounded()) archive.set_size_limit(std::min(share(kLargestShare), beside(file.size())));
  counters_.add(Counter::kArchiveBytes, archive.transact([&] {
    // The uses go first, so that the new turn takes over those of the turn that it continues.
    for (const auto& [name, use] : uses_) {
      if (archive.find_session(name))
        archive.put_use(name,
                        {.count = archive.read_use(name).count + use.count, .last_s = use.last_s});
    }
    SessionWriter(archive, runtime_, options_.coding).pack(file, import.layout, info, true);
  }));
  uses_.clear();
  rejected_.erase(info.name);
  return info.name;
}

bool SessionStore::has_room(const Archive& archive, uint64_t file_bytes) const {
  return archive.file().size() <= beside(file_bytes);
}

bool SessionStore::is_nearly_full() const {
  const std::optional<FileStatus> status =
      is_bounded() ? local_file_system().status(options_.path) : std::nullopt;
  return status && status->size_bytes > share(kNearlyFullShare);
}

void SessionStore::shrink(std::unique_ptr<ArchiveWriter> archive, uint64_t file_bytes, int round) {
  const uint64_t size_bytes = archive->file().size();
  archive->check_index();
  if (archive->health().records_lost)
    fail(ErrorKind::kCorrupt, "{} has lost records; run `kvtrie repair`", options_.path.string());
  std::vector<SessionEntry> kept = archive->sessions();
  std::set<std::string> pinned;
  for (const SessionEntry& entry : kept) {
    if (!entry.name.starts_with(kNamePrefix)) pinned.insert(entry.name);
  }
  // An archive that was too large from the start can be shrunk only by going past the limit.
  const uint64_t copy_bytes = beside(std::min(size_bytes, share(kLargestShare)));
  const uint64_t target = std::min(share(kKeptShare), beside(file_bytes) / 2) >> (2 * round);
  const Footprint footprint = measure_footprint(*archive, kept);
  uint64_t remaining = footprint.size_bytes();
  std::set<std::string> evicted(footprint.unreadable.begin(), footprint.unreadable.end());
  for (const Eviction& eviction : eviction_order(*archive, runtime_, footprint, pinned, now_s())) {
    if (remaining <= target) break;
    evicted.insert(eviction.name);
    remaining = eviction.remaining_bytes;
  }
  if (remaining > std::min(copy_bytes, beside(file_bytes)) ||
      static_cast<double>(remaining) > static_cast<double>(size_bytes) * (1 - kLeastFreedShare)) {
    fail(ErrorKind::kUnsupported,
         "--max-size leaves no room for a slot file of {} bytes and its session{}; raise it",
         file_bytes, pinned.empty() ? "" : " beside the sessions that serve did not make");
  }
  size_t count = std::erase_if(kept, [&](const SessionEntry& entry) {
    return evicted.contains(entry.name) && !pinned.contains(entry.name);
  });
  // The copy must take the place of a link's target.
  const std::filesystem::path path = std::filesystem::canonical(options_.path);
  const auto draft = [&] {
    std::unique_ptr<ArchiveWriter> copy = ArchiveWriter::draft(path);
    copy->set_size_limit(copy_bytes);
    return copy;
  };
  std::unique_ptr<ArchiveWriter> fresh = draft();
  if (!survives_damage([&] { rewrite(*archive, kept, *fresh, runtime_); })) {
    // Otherwise one damaged session would stop every save from now on.
    for (const DamagedSession& damaged :
         find_damaged(*archive, runtime_, kept, VerifyDepth::kContent)) {
      if (pinned.contains(damaged.name)) continue;
      counters_.warn(fmt::format("'{}' is damaged, and is evicted", damaged.name));
      count += std::erase_if(kept,
                             [&](const SessionEntry& entry) { return entry.name == damaged.name; });
    }
    fresh = draft();
    rewrite(*archive, kept, *fresh, runtime_);
  }
  fresh->copy_permissions_of(path);
  fresh->publish(true);
  counters_.add(Counter::kEvictions, count);
  counters_.add(Counter::kArchiveBytes, fresh->size_bytes());
  counters_.note(
      fmt::format("evicted {} of {} sessions, and compacted the archive from {} to {} bytes", count,
                  count + kept.size(), size_bytes, fresh->size_bytes()));
}

}  // namespace kvtrie
