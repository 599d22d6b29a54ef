#include "format/compact/live_records.h"
#include "format/compact/rewrite.h"
#include "tools/library/background_copy.h"
#include "tools/library/repository.h"
#include "tools/library/serving_record.h"
#include "tools/library/verified_copy.h"

namespace kvtrie {
namespace {

// Otherwise the archive is compacted into a new file. That keeps it open to release 1.0 if it was,
// and lets a model cut the blocks that only it can.
bool can_erase_in_place(ArchiveWriter& archive) {
  if (archive.features() == 0 || !archive.can_punch_holes()) return false;
  bool has_uncut_blocks = false;
  survives_damage(
      [&] { has_uncut_blocks = !sessions_with_unused_rows(archive, archive.sessions()).empty(); });
  return !has_uncut_blocks;
}

void free_unused_records(ArchiveWriter& archive) {
  const Footprint footprint =
      measure_footprint(archive, sessions_to_retain(archive), Granularity::kSegments);
  if (!footprint.unreadable.empty()) refuse_damaged(footprint.unreadable);
  archive.transact(
      [&] { archive.free_all_but(find_live_records(archive, footprint, Ownership(footprint))); });
  archive.punch_holes();
}

// Whole records go first, which makes room for the segments that must be cut.
void erase_in_place(ArchiveWriter& archive, Runtime& runtime) {
  free_unused_records(archive);
  if (archive.transact([&] { trim_all_segments(archive, runtime); }) != 0)
    free_unused_records(archive);
  archive.wipe_freed_space();
}

std::set<std::string> profiled_models(Archive& archive,
                                      std::span<const StoredConversation> conversations) {
  std::set<std::string> names;
  for (const Digest id : archive.profiles()) {
    survives_damage([&] {
      const Digest weights = archive.read_profile(id).identity.weights;
      for (const StoredConversation& conversation : conversations) {
        if (conversation.identity.weights == weights) names.insert(conversation.model);
      }
    });
  }
  return names;
}

}  // namespace

Conversations Repository::conversations(const ConversationFilter& filter) {
  return retry_if_freed([&] {
    Archive& archive = read();
    const Footprint footprint = measure_footprint(archive, archive.sessions());
    if (!footprint.unreadable.empty())
      notices().warn(
          fmt::format("{} cannot be read, and {} left out", list_names(footprint.unreadable),
                      footprint.unreadable.size() == 1 ? "is" : "are"),
          Remedy::kHealOrRepair);
    return find_conversations(archive, runtime_, footprint, filter);
  });
}

ForgetReport Repository::forget(const ConversationFilter& filter) {
  if (filter.is_empty()) fail(ErrorKind::kInvalidArgument, "nothing is selected to be forgotten");
  std::shared_ptr<ArchiveWriter> archive = lock(false);
  ForgetReport report{
      .forgotten = find_conversations(*archive, runtime_,
                                      measure_footprint(*archive, archive->sessions()), filter),
      .bytes_before = archive->occupied_bytes(),
      .bytes_after = report.bytes_before,
      .has_upstreams = !ServingRecord::read(*archive).upstreams.empty()};
  const std::vector<std::string> names = session_names(report.forgotten.selected);
  // A text may also lie in the bytes of sessions that are gone already.
  if (names.empty() && !filter.text && !filter.model) return report;
  remove_from(*archive, names);

  BackgroundCopy::discard(*this);
  try {
    if (can_erase_in_place(*archive)) {
      erase_in_place(*archive, runtime_);
    } else {
      archive.reset();
      compact({});
    }
  } catch (const Error& error) {
    fail(error.kind(), remedy_of(error),
         "{} removed, but what is no longer used is still in the file, until it is compacted: {}",
         counted(names.size(), "session") + (names.size() == 1 ? " is" : " are"), error.what());
  }
  archive.reset();
  report.bytes_after = read().occupied_bytes();
  report.profiled_models = profiled_models(read(), report.forgotten.selected);
  return report;
}

}  // namespace kvtrie
