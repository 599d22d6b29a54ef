#include "tools/serve/session_store.h"

#include <thread>

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kNamePrefix = "serve/";

// The archive and its compacted copy must fit the size limit together. So the archive grows to 0.6
// of the limit, and a compaction keeps 0.37, which leaves 0.03 for the error of its estimate.
constexpr double kLargestShare = 0.6;
constexpr double kKeptShare = 0.37;
// From this share on, an idle proxy compacts before a save has to wait for it.
constexpr double kNearlyFullShare = 0.55;
// A compaction that frees less of the archive is not worth its writes.
constexpr double kLeastFreedShare = 0.02;

// Sessions of the same model, tokens and cache types take each other's place.
std::string name_for(const Import& import, const ServedModel& model) {
  uint64_t hash = checksum_of(bytes_of(import.tokens), model.identity.key());
  for (const Section& section : import.layout.sections) {
    if (section.sliding) continue;
    for (const Plane& plane : section.planes)
      hash = checksum_of(bytes_of(traits(plane.shape.type).name), hash);
  }
  const auto mix = [&](auto value) {
    hash = checksum_of(bytes_of(std::array{static_cast<uint8_t>(value)}), hash);
  };
  mix(import.info.origin);  // A doubtful state must not replace a trusted one.
  if (model.rope_factors != RopeFactors::kUnknown) mix(model.rope_factors);
  return fmt::format("{}{:016x}", kNamePrefix, hash);
}

Notices notices_to(Counters& counters) {
  return Notices([&counters](Severity severity, std::string_view text, Remedy remedy) {
    const std::string line = counters.explain(text, remedy);
    severity == Severity::kNote ? counters.note(line) : counters.warn(line);
  });
}

}  // namespace

SessionStore::SessionStore(StoreOptions options, Runtime& runtime, Counters& counters)
    : options_(std::move(options)),
      counters_(counters),
      repository_(options_.path, runtime, {.notices = notices_to(counters)}) {}

std::optional<Match> SessionStore::find(const ServerTraits& server, std::span<const Token> tokens,
                                        uint32_t least) {
  if (tokens.size() < least) return std::nullopt;
  const auto restorable = [&](SessionReader& reader, const Session& session, uint32_t wanted) {
    if (!is_llama_format(session.info.format) || rejected_.contains(session.info.name)) return 0U;
    const StoredState stored = StoredState::read(reader, session);
    check_convertible(stored, server.sample.body);
    // Some servers reuse a window only if it has two cells more than they need.
    return stored.restorable(wanted, server.model.window == 0 ? 0 : server.model.window + 2);
  };
  const auto on_unusable = [&](const SessionInfo& info, const Error& error) {
    if (rejected_.insert(info.name).second)
      repository_.notices().warn(error.what(), remedy_of(error));
  };
  // No user is there to see that a session of an unrecorded model gave a wrong reply.
  TrustPolicy trust = TrustPolicy::for_storing(options_.trust, options_.coding.is_lossy());
  trust.takes_unrecorded = false;
  std::optional<FoundPrefix> found =
      repository_.find_prefix({.tokens = tokens,
                               .model = *server.model.spec,
                               .trust = trust,
                               .rope_factors = server.model.rope_factors,
                               .least_tokens = least,
                               .restorable = restorable,
                               .on_unusable = on_unusable});
  repository_.release();
  if (!found) return std::nullopt;
  SessionReader reader(*found->archive, repository_.runtime());
  return Match{.archive = found->archive,
               .stored = StoredState::read(reader, std::move(found->session)),
               .tokens = found->tokens};
}

void SessionStore::commit_uses() {
  if (!is_nearly_full()) repository_.commit_uses();
}

std::shared_ptr<ArchiveWriter> SessionStore::open(std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (;; std::this_thread::sleep_for(20ms)) {
    if (std::shared_ptr<ArchiveWriter> archive = repository_.try_lock(true)) return archive;
    if (std::chrono::steady_clock::now() >= deadline)
      fail(ErrorKind::kIo, "another command is writing to {}", options_.path.string());
    repository_.runtime().progress.check_cancelled();
  }
}

std::string SessionStore::add(ArchiveWriter& archive, const Source& file, Import import,
                              const ServedModel& model) {
  // What the server's own file records of the rotation outweighs what the user said.
  const Rotation recorded = import.info.identity.rotation;
  const ModelSpec spec = model.spec->with_layout(
      recorded != Rotation::kUnknown ? recorded : model.identity.rotation, 0);
  const NewSession session{.name = name_for(import, model),
                           .bytes = &file,
                           .import = std::move(import),
                           .rope_factors = model.rope_factors};
  if (is_bounded()) archive.set_size_limit(std::min(share(kLargestShare), beside(file.size())));
  const IngestReport report = repository_.add(archive, {&session, 1},
                                              {.model = spec,
                                               .coding = options_.coding,
                                               .replace = true,
                                               .labels = options_.labels,
                                               .requires_profile_fit = false});
  counters_.add(Counter::kArchiveBytes, report.bytes_added);
  rejected_.erase(session.name);
  return session.name;
}

bool SessionStore::has_room(const Archive& archive, uint64_t file_bytes) const {
  return archive.file().size() <= beside(file_bytes);
}

bool SessionStore::is_nearly_full() const {
  const std::optional<FileStatus> status =
      is_bounded() ? local_file_system().status(options_.path) : std::nullopt;
  return status && status->size_bytes > share(kNearlyFullShare);
}

void SessionStore::shrink(std::shared_ptr<ArchiveWriter> archive, uint64_t file_bytes, int round) {
  const std::shared_ptr<ArchiveWriter> writer = std::move(archive);
  const uint64_t size_bytes = writer->file().size();
  // An archive that was too large from the start can be shrunk only by going past the limit.
  const uint64_t copy_bytes = beside(std::min(size_bytes, share(kLargestShare)));
  const auto require_gain = [&](const CompactionReport& plan) {
    const auto worth_writing =
        static_cast<uint64_t>(static_cast<double>(size_bytes) * (1 - kLeastFreedShare));
    if (plan.estimated_bytes <= std::min({copy_bytes, beside(file_bytes), worth_writing})) return;
    fail(ErrorKind::kUnsupported,
         "--max-size leaves no room for a slot file of {} bytes and its session{}; raise it",
         file_bytes, plan.pinned == 0 ? "" : " beside the sessions that serve did not make");
  };
  // A later round means that the last one left too little room, so each keeps a quarter as much.
  const uint64_t target = std::min(share(kKeptShare), beside(file_bytes) / 2) >> (2 * round);
  const CompactionReport report = repository_.compact(
      *writer, {.max_bytes = target,
                .max_is_promised = false,
                .is_pinned = [](const std::string& name) { return !name.starts_with(kNamePrefix); },
                // Otherwise one damaged session would stop every save from now on.
                .evicts_damaged = true,
                .copy_limit_bytes = copy_bytes,
                .on_plan = require_gain});
  const size_t count = report.evicted.size();
  if (report.pinned != 0 && report.kept == report.pinned) {
    counters_.warn(
        fmt::format("the sessions that serve did not make take {}, which leaves no room to keep "
                    "any of its own; raise --max-size",
                    human_size(report.bytes_after)));
  }
  counters_.add(Counter::kEvictions, count);
  counters_.add(Counter::kArchiveBytes, report.bytes_after);
  counters_.note(
      fmt::format("evicted {} of {} sessions, and compacted the archive from {} to {} bytes", count,
                  count + report.kept, size_bytes, report.bytes_after));
}

}  // namespace kvtrie
