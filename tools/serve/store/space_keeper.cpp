#include "tools/serve/store/space_keeper.h"

namespace kvtrie {
namespace {

// These are shares of what the archive may occupy.
struct Shares {
  double limit;
  double trigger;
  double target;
};
// In place, an eviction frees 4% or more. It writes the index anew, which is a small part of that.
constexpr Shares kInPlace{.limit = 1, .trigger = 0.98, .target = 0.94};
// A session is appended as a lossy one before its exact rows are freed, and this share is kept for
// that.
constexpr double kShrinkersShare = 0.03;
// The archive and its copy must fit together, and what is saved meanwhile goes into both. With no
// holes the evicted sessions take their space until the end.
constexpr Shares kCopyWithoutHoles{.limit = 0.57, .trigger = 0.52, .target = 0.37};
constexpr Shares kCopyWithHoles{.limit = 0.49, .trigger = 0, .target = 0.45};

// A copy costs half of the sessions, so it is made only when the file seems this many times as
// large as the limit. But ext4 takes no file over 16 TiB, so it is made at half of that too.
constexpr uint64_t kMostApparentTimes = 64;
constexpr uint64_t kMostApparentBytes = uint64_t{8} << 40;
constexpr uint64_t kLeastApparentTimes = 2;
// An eviction that frees less than this part of the archive is not worth its writes.
constexpr uint64_t kLeastFreedPart = 100;

// Freeing writes the index anew, so with room to spare it waits until this part of the archive is
// unused. A copy writes everything, and waits for the second part. Neither is worth less than a
// megabyte.
constexpr uint64_t kUnusedPart = 8;
constexpr uint64_t kUnusedPartForCopy = 2;
constexpr uint64_t kLeastUnusedBytes = uint64_t{1} << 20;
// With no limit, a copy bounds the file's apparent size only from this on.
constexpr uint64_t kLeastCopiedApparentBytes = uint64_t{1} << 30;

uint64_t left_of(uint64_t total, uint64_t used) { return total - std::min(total, used); }

struct TurnedDown : std::exception {};

}  // namespace

std::shared_ptr<ArchiveWriter> lock_now(Repository& repository) {
  std::shared_ptr<ArchiveWriter> archive = repository.try_lock(true);
  if (!archive) throw ArchiveBusy();
  return archive;
}

// An archive that has been moved to a file system without holes has had its own filled.
uint64_t SpaceKeeper::occupied_by(Archive& archive) const {
  return has_holes_.value_or(true) ? archive.occupied_bytes() : archive.file().size();
}

void SpaceKeeper::look() {
  if (!repository_.exists()) {
    copy_.reset();
    BackgroundCopy::discard(repository_);
    occupied_bytes_ = apparent_bytes_ = kFirstRecordOffset;
    budget_.claim_for_archive(occupied_bytes_);
    return;
  }
  occupied_bytes_ = occupied_by(repository_.read());
  apparent_bytes_ = repository_.read().size_bytes();
  repository_.release();
  budget_.claim_for_archive(occupied_bytes_ +
                            BackgroundCopy::leftover_bytes(repository_).value_or(0));
  if (has_holes_) return;
  const std::shared_ptr<ArchiveWriter> archive = lock_now(repository_);
  const bool has_holes = archive->can_punch_holes();
  if (has_holes) survives_damage([&] { archive->punch_holes(); });
  has_holes_ = has_holes;
  occupied_bytes_ = occupied_by(*archive);
  if (!has_holes && budget_.is_bounded()) {
    budget_.set_archive_share(kCopyWithoutHoles.limit);
    counters_.note(fmt::format(
        "the file system of {} cannot punch holes, so only about half of --max-size holds sessions",
        repository_.path().string()));
  }
  if (!BackgroundCopy::leftover_bytes(repository_)) return;
  if (needs_copy()) {
    copy_.emplace(repository_);
  } else {
    BackgroundCopy::discard(repository_);
  }
}

bool SpaceKeeper::needs_copy() const {
  const uint64_t times = std::clamp(kMostApparentBytes / std::max<uint64_t>(budget_.max_bytes(), 1),
                                    kLeastApparentTimes, kMostApparentTimes);
  const bool has_grown = apparent_bytes_ > uncopied_until_bytes_ &&
                         left_of(apparent_bytes_, occupied_bytes_) / times > budget_.max_bytes();
  return !has_holes_.value_or(true) || has_grown;
}

SpaceKeeper::Levels SpaceKeeper::levels() const {
  const Shares shares = !has_holes_.value_or(true) ? kCopyWithoutHoles
                        : copy_                    ? kCopyWithHoles
                                                   : kInPlace;
  const bool keeps_share = shrinker_.is_active && shrinker_.is_active();
  const double total =
      static_cast<double>(budget_.archive_limit()) * (keeps_share ? 1 - kShrinkersShare : 1);
  return {.limit = static_cast<uint64_t>(total * shares.limit),
          .trigger = static_cast<uint64_t>(total * shares.trigger),
          .target = static_cast<uint64_t>(total * shares.target)};
}

bool SpaceKeeper::has_room(uint64_t growth_bytes) {
  if (!budget_.is_bounded()) return true;
  look();
  return occupied_bytes_ + growth_bytes <= levels().limit;
}

void SpaceKeeper::make_room(uint64_t growth_bytes, uint64_t whole_bytes) {
  const auto finish_copy = [&] {
    if (!copy_ || advance_copy(is_out_of_time_)) return;
    if (!is_out_of_time_()) throw ArchiveBusy();
    fail(ErrorKind::kUnsupported, "there is no time left to make room for it");
  };
  if (has_room(growth_bytes)) return;
  finish_copy();
  if (has_room(growth_bytes)) return;
  const Levels level = levels();
  // A save is waiting, so no more is made lossy than it needs.
  if (whole_bytes <= level.limit)
    shrink(left_of(has_holes_.value_or(true) ? level.limit : level.target, growth_bytes),
           is_out_of_time_);
  if (has_room(growth_bytes)) return;
  bool has_pinned = false;
  const auto leaves_room = [&](const CompactionReport& plan) {
    has_pinned = plan.pinned != 0;
    const uint64_t needed = plan.kept == plan.pinned ? whole_bytes : growth_bytes;
    const uint64_t copy_room =
        left_of(budget_.archive_limit(), std::min(occupied_bytes_, level.limit));
    return plan.bytes_after + needed <= level.limit &&
           (has_holes_.value_or(true) || plan.bytes_after <= copy_room);
  };
  const uint64_t target = std::min(level.target, left_of(level.limit, growth_bytes));
  if (whole_bytes > level.limit || !evict(target, leaves_room)) {
    fail(ErrorKind::kUnsupported,
         "--max-size leaves no room for its {}, as the archive may now take {}{}; raise it",
         human_size(whole_bytes), human_size(level.limit),
         has_pinned ? " with the sessions that serve did not make" : "");
  }
  if (!has_holes_.value_or(true)) copy_.emplace(repository_);
  finish_copy();
}

void SpaceKeeper::allow_growth(ArchiveWriter& archive, uint64_t growth_bytes) {
  if (!budget_.is_bounded()) return;
  const uint64_t occupied = occupied_by(archive);
  const uint64_t wanted = std::min(growth_bytes, left_of(levels().limit, occupied));
  archive.set_size_limit(archive.size_bytes() +
                         budget_.claim_for_archive(occupied + copy_bytes(), wanted));
}

void SpaceKeeper::settle(ArchiveWriter& archive) {
  if (budget_.is_bounded()) budget_.claim_for_archive(occupied_by(archive) + copy_bytes());
}

void SpaceKeeper::append(ArchiveWriter& archive, const std::function<void()>& work) {
  const uint64_t written_before = archive.bytes_written();
  const auto account = [&] {
    count_written(archive.bytes_written() - written_before);
    settle(archive);
  };
  if (budget_.is_bounded()) {
    archive.set_size_limit(
        archive.size_bytes() +
        budget_.claim_for_archive(occupied_by(archive) + copy_bytes(), UINT64_MAX));
  }
  try {
    work();
  } catch (const std::exception&) {
    account();
    throw;
  }
  account();
}

void SpaceKeeper::free_unused() {
  look();
  unused_bytes_ = 0;
  if (copy_ || (!has_holes_.value_or(true) && budget_.is_bounded()))
    return;  // The next copy leaves them out.
  if (has_holes_.value_or(true)) {
    evict(UINT64_MAX, [](const CompactionReport&) { return true; });
  } else {
    copy_.emplace(repository_);
  }
}

void SpaceKeeper::free_if_worth_it() {
  if (unused_bytes_ < kLeastUnusedBytes || copy_) return;
  look();
  const uint64_t part = has_holes_.value_or(true) ? kUnusedPart : kUnusedPartForCopy;
  if (unused_bytes_ < occupied_bytes_ / part || !repository_.exists()) return;
  const uint64_t most_apparent_bytes =
      std::clamp(kMostApparentTimes * occupied_bytes_, kLeastCopiedApparentBytes,
                 occupied_bytes_ + kMostApparentBytes);
  if (budget_.is_bounded() ||
      apparent_bytes_ <= std::max(most_apparent_bytes, uncopied_until_bytes_))
    return free_unused();
  unused_bytes_ = 0;
  copy_.emplace(repository_);
}

void SpaceKeeper::free_before_exit() try {
  if (unused_bytes_ == 0 || !repository_.exists()) return;
  look();
  if (has_holes_ == true) free_unused();
} catch (const ArchiveBusy&) {  // NOLINT(bugprone-empty-catch)
}

bool SpaceKeeper::tidy(const std::function<bool()>& should_pause) {
  if (!budget_.is_bounded() && !copy_) return false;
  look();
  if (copy_) return !advance_copy(should_pause);
  if (!repository_.exists()) return false;
  if (has_holes_.value_or(true) && needs_copy() && begin_rare_copy()) return true;
  const Levels level = levels();
  if (occupied_bytes_ > level.trigger && !shrink(level.target, should_pause)) return true;
  bool is_reserve_too_large = false;
  const auto is_worth_it = [&](const CompactionReport& plan) {
    // Nothing is evicted for a slot file that would have no room even so.
    is_reserve_too_large = plan.bytes_after > level.limit && budget_.give_up_reserve();
    const uint64_t copy_room =
        left_of(budget_.archive_limit(), std::min(occupied_bytes_, level.limit));
    return !is_reserve_too_large &&
           plan.bytes_after + occupied_bytes_ / kLeastFreedPart < occupied_bytes_ &&
           (has_holes_.value_or(true) || plan.bytes_after <= copy_room);
  };
  if (occupied_bytes_ <= level.trigger || !evict(level.target, is_worth_it))
    return is_reserve_too_large;
  if (!has_holes_.value_or(true)) copy_.emplace(repository_);
  return copy_.has_value();
}

bool SpaceKeeper::begin_rare_copy() {
  uncopied_until_bytes_ = apparent_bytes_ + budget_.max_bytes();
  copy_.emplace(repository_);
  const Levels level = levels();
  try {
    if (evict(level.target,
              [&](const CompactionReport& plan) { return plan.bytes_after <= level.limit; }))
      return true;
  } catch (const std::exception&) {
    copy_.reset();
    throw;
  }
  copy_.reset();
  return false;
}

// With no holes nothing is freed until the copy, so the shrinker is asked only once.
bool SpaceKeeper::shrink(uint64_t target_bytes, const std::function<bool()>& should_pause) {
  while (shrinker_.shrink && occupied_bytes_ > target_bytes) {
    Shrunk shrunk = shrinker_.shrink(occupied_bytes_ - target_bytes, should_pause);
    spared_ = std::move(shrunk.spared);
    if (shrunk.has_changed) free_unused();
    if (shrunk.was_paused) return false;
    if (!shrunk.has_changed || !has_holes_.value_or(true) || copy_) break;
  }
  return true;
}

bool SpaceKeeper::evict(uint64_t target_bytes,
                        const std::function<bool(const CompactionReport&)>& accepts) try {
  const std::shared_ptr<ArchiveWriter> archive = lock_now(repository_);
  const CompactionReport report = repository_.evict(
      *archive, {.max_bytes = target_bytes,
                 .max_is_promised = false,
                 .is_pinned =
                     [&](const std::string& name) {
                       return !name.starts_with(kServeNamePrefix) || spared_.contains(name);
                     },
                 // Otherwise one damaged session would stop every save from now on.
                 .evicts_damaged = true,
                 .is_serving = true,
                 .on_plan =
                     [&](const CompactionReport& plan) {
                       if (!accepts(plan)) throw TurnedDown();
                     }});
  occupied_bytes_ = occupied_by(*archive);
  unused_bytes_ = 0;
  settle(*archive);
  count_written(archive->bytes_written());
  const size_t count = report.evicted.size();
  if (count == 0 && report.bytes_after <= target_bytes) return true;
  counters_.add(Counter::kEvictions, count);
  counters_.note(
      fmt::format("evicted {} of {} sessions, which takes the archive from {} to {} bytes", count,
                  count + report.kept, report.bytes_before, report.bytes_after));
  if (report.pinned > spared_.size() && report.kept == report.pinned &&
      report.bytes_after > target_bytes) {
    counters_.warn(fmt::format(
        "the sessions that serve did not make take {}, which leaves little room to keep "
        "any of its own; raise --max-size",
        human_size(report.bytes_after)));
  }
  return true;
} catch (const TurnedDown&) {
  return false;
} catch (const Error&) {
  // The space may count as freed though it was never punched, so that is made sure of first.
  if (has_holes_ == true) has_holes_.reset();
  throw;
}

bool SpaceKeeper::advance_copy(const std::function<bool()>& should_pause) {
  // An archive that was too large from the start can be shrunk only by going past the limit.
  const uint64_t counted_bytes = std::min(occupied_bytes_, levels().limit);
  const uint64_t limit_bytes =
      copy_bytes() + budget_.claim_for_archive(counted_bytes + copy_bytes(), UINT64_MAX);
  const uint64_t written_before = copy_->file().bytes_written();
  bool is_complete = false;
  try {
    is_complete = copy_->advance(limit_bytes, should_pause);
  } catch (const Error& error) {
    count_written(copy_->file().bytes_written() - written_before);
    // Another attempt begins anew, without the records that have been evicted since this one began.
    const bool was_full = copy_->file().was_full();
    copy_.reset();
    if (error.kind() != ErrorKind::kInterrupted) BackgroundCopy::discard(repository_);
    uncopied_until_bytes_ =
        apparent_bytes_ + (budget_.is_bounded() ? budget_.max_bytes() : apparent_bytes_);
    look();
    if (was_full)
      fail(ErrorKind::kUnsupported,
           "--max-size leaves no room for a copy of the archive; raise it");
    throw;
  }
  count_written(copy_->file().bytes_written() - written_before);
  if (is_complete) {
    counters_.note(
        fmt::format("compacted the archive from {} to {} bytes", apparent_bytes_, copy_bytes()));
    copy_.reset();
    uncopied_until_bytes_ = 0;
  }
  look();
  return is_complete;
}

void SpaceKeeper::count_written(uint64_t bytes) {
  counters_.add(Counter::kArchiveBytes, bytes);
  counters_.add(Counter::kHousekeepingBytes, bytes);
}

}  // namespace kvtrie
