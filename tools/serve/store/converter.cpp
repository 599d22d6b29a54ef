#include "tools/serve/store/converter.h"

#include "tools/library/lossy_conversion.h"

namespace kvtrie {

void Converter::approve(Approval approval) {
  if (const std::shared_ptr<const ProfileFile> profile = std::move(approval.new_profile)) {
    const uint64_t size_bytes = profile->profile().size_bytes();
    space_.make_room(size_bytes, size_bytes);
    const std::shared_ptr<ArchiveWriter> archive = lock_now(repository_);
    space_.append(*archive, [&] {
      archive->transact([&] { store_profile(*archive, repository_.runtime(), *profile); });
    });
    counters_.add(Counter::kProfilesTrained, 1);
  }
  std::erase_if(approvals_, [&](const Approval& old) {
    return old.model.identity.is_same_model(approval.model.identity);
  });
  approvals_.push_back(std::move(approval));
}

bool Converter::converts_states(Archive& archive, const Approval& approval) const {
  const std::optional<Profile> profile = coding_.find_bases(&archive, approval.model.identity);
  return profile && profile->state_steps();
}

std::optional<uint64_t> Converter::convert_one(const Approval& approval, const std::string& name,
                                               uint64_t freed_bytes) {
  const ServedModel& model = approval.model;
  const std::shared_ptr<ArchiveWriter> archive = lock_now(repository_);
  // Another command may have removed or replaced it since the plan was made.
  const std::optional<SessionEntry> entry = archive->find_session(name);
  if (!entry) return std::nullopt;
  const Session session = archive->read_session(*entry);
  if (!may_become_lossy(session.info) || !can_be_lossy(session.layout) ||
      conversion_cost(repository_, session, *model.spec, approval.size_share,
                      converts_states(*archive, approval)) > freed_bytes)
    return std::nullopt;
  const std::shared_ptr<SlotFile> scratch = folder_.create(session.info.source_bytes);
  const auto lacks_room = [&] {
    if (!std::exchange(has_told_of_room_, true))
      counters_.note(fmt::format(
          "'{}' stays exact for now, as --max-size leaves no room to make it lossy", name));
    return std::nullopt;
  };
  if (!scratch) return lacks_room();
  const ModelSpec spec = model.spec->with_layout(session.info.identity.rotation, 0);
  uint64_t added_bytes = 0;
  try {
    space_.append(*archive, [&] {
      added_bytes = convert_session(repository_, *archive, session, scratch->file(),
                                    {.model = spec, .coding = coding_, .replace = true});
    });
  } catch (const Error&) {
    if (archive->was_full()) return lacks_room();
    throw;
  }
  return added_bytes;
}

SpaceKeeper::Shrunk Converter::convert(uint64_t wanted_bytes, uint64_t spared_bytes,
                                       const std::function<bool()>& should_pause) {
  SpaceKeeper::Shrunk all;
  for (const Approval& approval : approvals_) {
    if (all.was_paused || !repository_.exists()) break;
    SpaceKeeper::Shrunk one =
        convert_model(approval, wanted_bytes, spared_bytes / approvals_.size(), should_pause);
    all.has_changed = all.has_changed || one.has_changed;
    all.was_paused = one.was_paused;
    all.spared.merge(one.spared);
  }
  return all;
}

// This takes what it frees off `wanted_bytes`.
SpaceKeeper::Shrunk Converter::convert_model(const Approval& approval, uint64_t& wanted_bytes,
                                             uint64_t spared_bytes,
                                             const std::function<bool()>& should_pause) {
  ConversionPlan plan;
  {
    const std::shared_ptr<ArchiveWriter> archive = lock_now(repository_);
    plan = plan_conversion(*archive, repository_.runtime(), approval.model.identity, wanted_bytes,
                           spared_bytes, converts_states(*archive, approval));
    space_.append(*archive,
                  [&] { remove_superseded(*archive, repository_.runtime(), plan.superseded); });
  }
  SpaceKeeper::Shrunk result{.has_changed = !plan.superseded.empty(),
                             .spared = std::move(plan.spared)};
  // A shared prefix is freed only with the last session that has it, so all share what they will
  // free.
  uint64_t left_bytes = 0;
  for (const Eviction& next : plan.converted) left_bytes += next.freed_bytes;
  uint64_t lossy_bytes = 0;
  size_t count = 0;
  for (const Eviction& next : plan.converted) {
    result.was_paused = should_pause();
    if (result.was_paused) break;
    std::optional<uint64_t> added_bytes;
    try {
      if (!failed_.contains(next.name)) added_bytes = convert_one(approval, next.name, left_bytes);
    } catch (const Error& error) {
      failed_.insert(next.name);
      counters_.warn(fmt::format("'{}' stays exact: {}", next.name,
                                 counters_.explain(error.what(), remedy_of(error))));
    }
    left_bytes -= std::min(left_bytes, added_bytes.value_or(next.freed_bytes));
    if (!added_bytes) continue;
    wanted_bytes -= std::min(wanted_bytes, next.freed_bytes);
    lossy_bytes += *added_bytes;
    ++count;
  }
  if (count == 0) return result;
  result.has_changed = true;
  counters_.note(fmt::format("made {} lossy, in {} of new rows", counted(count, "session"),
                             human_size(lossy_bytes)));
  counters_.add(Counter::kConversions, count);
  return result;
}

}  // namespace kvtrie
