// The methods of Store that list, add, label, remove and search for sessions.

#include <deque>

#include "tools/api/states.h"
#include "tools/api/virtual_files.h"

namespace kvtrie {
namespace {

NewSession session_of(const NewEntry& entry, std::deque<PiecesSource>& sources) {
  return {.name = entry.name,
          .path = entry.path,
          .bytes = entry.path.empty() ? &sources.emplace_back(entry.pieces) : nullptr,
          .tokens = entry.tokens,
          .labels = entry.labels,
          .origin = entry.continues_lossy ? std::optional(Origin::kContinued) : std::nullopt};
}

std::optional<Prefix> prefix_of(const std::optional<FoundPrefix>& found, std::string& last_found) {
  last_found = found ? found->session.info.name : "";
  if (!found) return std::nullopt;
  const SessionInfo& info = found->session.info;
  return Prefix{.name = info.name, .tokens = found->tokens, .is_lossy = info.has_lossy_past()};
}

}  // namespace

Store::Store(const std::filesystem::path& path, StoreOptions options)
    : state_(std::make_unique<State>(std::filesystem::absolute(path), std::move(options))) {
  // A file that is no archive, or a folder in which none can be made, is an error at once.
  Repository& repository = state_->repository;
  state_->call([&] {
    repository.exists() ? void(repository.read()) : void(repository.draft(repository.path()));
  });
}

Store::Store(RangeReader reader, StoreOptions options)
    : state_(std::make_unique<State>(std::make_unique<RemoteFile>(std::move(reader)),
                                     std::move(options))) {}

Store::~Store() = default;

std::vector<Entry> Store::list() {
  return state_->call([&] {
    return retry_if_freed([&] {
      std::vector<Entry> entries;
      if (!state_->repository.exists()) return entries;
      Archive& archive = state_->repository.read();
      for (const SessionEntry& entry : archive.sessions())
        entries.push_back(naming_damage("'" + entry.name + "'",
                                        [&] { return entry_of(archive.read_info(entry)); }));
      return entries;
    });
  });
}

std::optional<Entry> Store::find(const std::string& name) {
  const auto look_up = [&]() -> std::optional<Entry> {
    if (!state_->repository.exists()) return std::nullopt;
    Archive& archive = state_->repository.read();
    const std::optional<SessionEntry> entry = archive.find_session(name);
    return entry ? std::optional(entry_of(archive.read_info(*entry))) : std::nullopt;
  };
  return state_->call([&] { return retry_if_freed(look_up); });
}

std::vector<Added> Store::add(std::span<const NewEntry> entries, const AddOptions& options) {
  return state_->call([&] {
    const ModelSpec& model = state_->use(options.model);
    const CodingSpec coding({.codec = options.codec,
                             .quality = options.quality,
                             .level = options.level,
                             .profile = text_unless_empty(options.profile)},
                            model.identity(), local_file_system(), state_->runtime);
    std::deque<PiecesSource> sources;
    std::vector<NewSession> sessions;
    sessions.reserve(entries.size());
    for (const NewEntry& entry : entries) sessions.push_back(session_of(entry, sources));
    const IngestReport report = state_->repository.add(sessions, {.model = model,
                                                                  .coding = coding,
                                                                  .replace = options.replace,
                                                                  .requires_profile_fit = false});
    std::vector<Added> added;
    added.reserve(report.sessions.size());
    for (const IngestedSession& session : report.sessions) {
      added.push_back({.entry = entry_of(session.info),
                       .shared_tokens = session.shared_tokens,
                       .warning = explain(session.warning, session.remedy, state_->wording)});
    }
    return added;
  });
}

void Store::remove(std::span<const std::string> names) {
  state_->call([&] { state_->repository.remove(names); });
}

std::vector<Entry> Store::label(std::span<const std::string> names, const LabelOptions& options) {
  return state_->call([&] {
    const ModelSpec model =
        state_->use(options.model).with_layout(rotation_of(options.rotated), options.kv_heads);
    Relabelling change{.model = model, .labels = options.labels};
    if (options.origin) change.origin = origin_named(*options.origin);
    std::vector<Entry> entries;
    for (const SessionInfo& info : state_->repository.label(names, change))
      entries.push_back(entry_of(info));
    return entries;
  });
}

std::optional<Prefix> Store::longest_prefix(std::span<const int32_t> tokens,
                                            const std::optional<Model>& model, bool exact_only) {
  return state_->call([&] {
    const PrefixQuery query{
        .tokens = tokens,
        .model = state_->use(model),
        .trust = TrustPolicy::at(exact_only ? Origin::kImported : Origin::kContinued)};
    return prefix_of(state_->repository.find_prefix(query), state_->last_found);
  });
}

std::optional<Prefix> Store::find_prefix(std::span<const int32_t> tokens,
                                         const std::optional<Model>& model, Trust trust) {
  static_assert(static_cast<Origin>(Trust::kLossy) == Origin::kContinued &&
                static_cast<Origin>(Trust::kAny) == Origin::kShifted);
  return state_->call([&] {
    const PrefixQuery query{.tokens = tokens,
                            .model = state_->use(model),
                            .trust = TrustPolicy::at(static_cast<Origin>(trust)),
                            .checks_blocks = true};
    return prefix_of(state_->repository.find_prefix(query), state_->last_found);
  });
}

void Store::note_use(const std::string& name) {
  state_->call([&] {
    state_->session(name, {});
    // Reading the session afterwards is part of the same use.
    state_->last_found = name;
    state_->note_restored(name);
  });
}

std::vector<std::string> Store::take_warnings() {
  return state_->call([&] {
    state_->repository.report_health();
    return std::exchange(state_->warnings, {});
  });
}

}  // namespace kvtrie
