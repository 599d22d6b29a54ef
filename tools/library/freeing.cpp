// Eviction that copies nothing: the sessions are removed, and their records freed in place.

#include <algorithm>

#include "format/compact/live_records.h"
#include "format/compact/rewrite.h"
#include "tools/library/repository.h"
#include "tools/library/verified_copy.h"

namespace kvtrie {
namespace {

struct FreeingPlan {
  CompactionReport report;
  size_t damaged = 0;  // This many of the first evicted sessions are damaged.
  LiveRecords live;
};

// Nothing tells what a session with damaged records holds, so it must go before anything is freed.
std::vector<Eviction> damaged_sessions(const Footprint& footprint, const RetentionPolicy& policy,
                                       const std::set<std::string>& pinned) {
  std::vector<Eviction> damaged;
  for (const std::string& name : footprint.unreadable) {
    if (!policy.evicts_damaged || pinned.contains(name)) refuse_damaged(footprint.unreadable);
    damaged.push_back({.name = name});
  }
  return damaged;
}

FreeingPlan make_plan(Archive& archive, Runtime& runtime, const RetentionPolicy& policy) {
  std::vector<SessionEntry> sessions = sessions_to_retain(archive);
  const EvictionSetting setting{.pinned = policy.pinned_among(archive, sessions),
                                .now_s = now_s(),
                                .is_serving = policy.is_serving};
  const Footprint footprint = measure_footprint(archive, sessions, Granularity::kSegments);
  FreeingPlan plan{.report = {.evicted = damaged_sessions(footprint, policy, setting.pinned),
                              .pinned = setting.pinned.size(),
                              .bytes_before = archive.occupied_bytes()},
                   .damaged = footprint.unreadable.size()};
  CompactionReport& report = plan.report;
  std::map<std::string_view, uint32_t> numbers;
  for (uint32_t s = 0; s < footprint.sessions.size(); ++s)
    numbers[footprint.sessions[s].info.name] = s;
  const uint64_t max_bytes = policy.max_bytes.value_or(UINT64_MAX);
  const std::vector<Eviction> order = policy.max_bytes
                                          ? eviction_order(archive, runtime, footprint, setting)
                                          : std::vector<Eviction>();
  Ownership ownership(footprint);
  auto next = order.begin();
  // The footprint leaves out the sectors that live and dead records share, so it is corrected until
  // the real size fits.
  for (uint64_t size_bytes = footprint.size_bytes();;) {
    for (; size_bytes > max_bytes && next != order.end(); ++next) {
      size_bytes -= std::min(size_bytes, next->freed_bytes);
      ownership.give_up(numbers.extract(next->name).mapped(), [](uint32_t, uint32_t) {});
      report.evicted.push_back(*next);
    }
    std::erase_if(sessions,
                  [&](const SessionEntry& entry) { return !numbers.contains(entry.name); });
    plan.live = find_live_records(archive, footprint, ownership);
    size_bytes = report.bytes_after = occupied_after_freeing(archive, plan.live, sessions);
    if (size_bytes <= max_bytes || next == order.end()) break;
    runtime.progress.check_cancelled();
  }
  report.kept = sessions.size();
  if (report.bytes_after > max_bytes && policy.max_is_promised) {
    fail(ErrorKind::kUnsupported, Remedy::kRaiseSizeLimit,
         "the header, the profiles and the pinned sessions take {}, more than the limit of {}",
         human_size(report.bytes_after), human_size(max_bytes));
  }
  return plan;
}

// Cuts the unused rows out of segments, and frees those, within the room that an eviction has made.
// That is only ever a gain, so it is left undone if it meets damage or has too little room.
void trim(ArchiveWriter& archive, Runtime& runtime, uint64_t room_bytes) {
  struct TooLittle : std::exception {};
  archive.set_size_limit(archive.size_bytes() + room_bytes);
  try {
    archive.transact([&] {
      // The other half is for the records and the index.
      if (!trim_segments(archive, runtime, room_bytes / 2)) throw TooLittle();
      const Footprint footprint =
          measure_footprint(archive, archive.sessions(), Granularity::kSegments);
      if (!footprint.unreadable.empty()) refuse_damaged(footprint.unreadable);
      archive.free_all_but(find_live_records(archive, footprint, Ownership(footprint)));
    });
    archive.punch_holes();
  } catch (const TooLittle&) {  // NOLINT(bugprone-empty-catch)
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt && !archive.was_full()) throw;
  }
  archive.set_size_limit(UINT64_MAX);
}

}  // namespace

CompactionReport Repository::plan_freeing(Archive& archive, const RetentionPolicy& policy) {
  return make_plan(archive, runtime_, policy).report;
}

CompactionReport Repository::evict(ArchiveWriter& archive, const RetentionPolicy& policy) {
  try_to_commit_uses(archive);
  const bool frees = archive.can_punch_holes();
  FreeingPlan plan = make_plan(archive, runtime_, policy);
  if (policy.on_plan) policy.on_plan(plan.report);
  archive.transact([&] {
    const std::map<std::string, Use> uses = inherited_uses(archive, plan.report.evicted);
    SessionWriter writer(archive, runtime_);
    for (const Eviction& eviction : plan.report.evicted) writer.remove(eviction.name);
    for (const auto& [name, use] : uses) archive.put_use(name, use);
    if (frees) archive.free_all_but(plan.live);
  });
  for (const Eviction& eviction : std::span(plan.report.evicted).first(plan.damaged))
    notices().warn(fmt::format("'{}' is damaged, and is evicted", eviction.name));
  if (frees) {
    archive.punch_holes();
    const uint64_t room_bytes =
        plan.report.bytes_before - std::min(plan.report.bytes_before, archive.occupied_bytes());
    trim(archive, runtime_, policy.max_bytes ? room_bytes : archive.occupied_bytes());
    plan.report.bytes_after = archive.occupied_bytes();
  }
  return plan.report;
}

}  // namespace kvtrie
