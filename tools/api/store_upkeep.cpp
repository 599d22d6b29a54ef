// The methods of Store that work on a whole archive: checking, inspecting, compacting and copying.

#include "tools/api/states.h"

namespace kvtrie {
namespace {

std::vector<std::string> names_of(const auto& things) {
  std::vector<std::string> names;
  names.reserve(things.size());
  for (const auto& thing : things) names.push_back(thing.name);
  return names;
}

EntryDetails details_of(const ArchiveInventory::Item& item) {
  const SessionInfo& info = item.info;
  return {.entry = entry_of(info),
          .origin = kOriginNames[static_cast<size_t>(info.origin)],
          .max_kl = info.is_lossy() ? std::optional(info.max_kl) : std::nullopt,
          .stored_bytes = item.bytes.stored,
          .own_bytes = item.bytes.own,
          .modified_ns = info.modified_ns,
          .stored_s = info.stored_s,
          .last_used_s = item.use.count != 0 ? std::optional(item.use.last_s) : std::nullopt,
          .uses = item.use.count};
}

Copied copied_of(const CopyReport& report) {
  return {.names = names_of(report.sessions),
          .lost = names_of(report.lost),
          .archive_bytes = report.archive_bytes,
          .bytes_added = report.bytes_added};
}

}  // namespace

std::vector<std::string> Store::verify() {
  return state_->call([&] { return state_->damaged_sessions(); });
}

std::vector<std::string> Store::State::damaged_sessions() {
  const VerifyReport report = repository.verify({});
  if (report.damaged.empty() || report.records_lost)
    report.require_complete(repository.path(), runtime);
  return names_of(report.damaged);
}

Checked Store::check(const CheckOptions& options) {
  return state_->call([&] {
    state_->use(options.model);
    const VerifyReport report = state_->repository.verify(
        {.names = options.names,
         .depth = options.quick ? VerifyDepth::kChecksums : VerifyDepth::kContent});
    Checked checked{.without_model = report.without_model,
                    .index_damaged = report.index_damaged,
                    .records_lost = report.records_lost,
                    .ok = report.is_ok()};
    for (const DamagedSession& damaged : report.damaged)
      checked.damaged[damaged.name] = damaged.cause;
    return checked;
  });
}

Inventory Store::inspect() {
  return state_->call([&] {
    const ArchiveInventory found = state_->repository.inspect();
    Inventory inventory{.damaged = found.footprint.unreadable,
                        .archive_bytes = found.archive_bytes,
                        .source_bytes = found.source_bytes,
                        .reclaimable_bytes = found.reclaimable_bytes};
    for (const ArchiveInventory::Item& item : found.sessions)
      inventory.sessions.push_back(details_of(item));
    for (size_t kind = 0; kind < kContentKinds; ++kind)
      inventory.bytes[kContentNames[kind]] = found.bytes_by_content[kind];
    return inventory;
  });
}

Compacted Store::compact(const CompactOptions& options) {
  return state_->call([&] {
    const CodingSpec coding({.codec = options.codec,
                             .quality = options.quality,
                             .level = options.level,
                             .profile = text_unless_empty(options.profile)},
                            state_->use(options.model).identity(), local_file_system(),
                            state_->runtime);
    if (options.quality && !coding.is_lossy())
      fail(ErrorKind::kInvalidArgument,
           "a quality is for the codec lossy, which is never the default");
    const RetentionPolicy policy{.max_bytes = options.max_bytes,
                                 .pins = options.pins,
                                 .in_place = options.in_place,
                                 .coding = coding,
                                 .names = options.names};
    Repository& repository = state_->repository;
    const CompactionReport report =
        options.dry_run ? repository.plan_compaction(policy) : repository.compact(policy);
    return Compacted{.evicted = names_of(report.evicted),
                     .reduced = report.reduced,
                     .sessions_kept = report.kept,
                     .bytes_before = report.bytes_before,
                     .archive_bytes = report.bytes_after};
  });
}

Copied Store::copy(const std::filesystem::path& path, const CopyOptions& options) {
  return state_->call([&] {
    state_->use(options.model);
    return copied_of(state_->repository.copy_to(options.names, path, options.overwrite));
  });
}

Copied Store::copy_into(const std::filesystem::path& other, const CopyOptions& options) {
  return state_->call([&] {
    state_->use(options.model);
    Repository target(other, state_->runtime, state_->repository_options());
    return copied_of(state_->repository.copy_into(options.names, target, options.replace));
  });
}

Copied Store::repair(const std::filesystem::path& path, const CopyOptions& options) {
  return state_->call([&] {
    if (!options.names.empty())
      fail(ErrorKind::kInvalidArgument, "a repair takes all sessions, and no names");
    state_->use(options.model);
    return copied_of(state_->repository.repair(path, options.overwrite));
  });
}

}  // namespace kvtrie
