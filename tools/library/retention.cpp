#include <algorithm>

#include "tools/library/background_copy.h"
#include "tools/library/recoding_notices.h"
#include "tools/library/repository.h"
#include "tools/library/serving_record.h"
#include "tools/library/verified_copy.h"

namespace kvtrie {
namespace {

// A profile saves at least these shares of exact rows, in the exact codec and by making them lossy.
// docs/results.md has the measured savings, which are larger.
constexpr double kLeastExactSaving = 0.05;
constexpr double kLeastLossySaving = 0.75;

class Compaction {
 public:
  Compaction(Repository& repository, Archive& archive, const RetentionPolicy& policy, bool dry_run)
      : repository_(repository), archive_(archive), policy_(policy), coding_(policy.coding) {
    sessions_ = sessions_to_retain(archive);
    pinned_ = policy.pinned_among(archive, sessions_);
    profile_bytes_ = new_profile_bytes();
    plan();
    check_profile();
    if (!coding_.any_given()) return;
    announce_recoding(archive, kept_, recoding_, coding_, dry_run, repository.runtime(),
                      repository.notices());
    warn_of_growth();
  }

  const CompactionReport& report() const { return report_; }

  void run() {
    const std::filesystem::path path = repository_.real_path();
    const uint64_t free_bytes = repository_.files().free_bytes_beside(path);
    if (free_bytes < estimate() && !coding_.shrinks_rows()) {
      fail(ErrorKind::kIo, Remedy::kFreeSpace,
           "compacting {} needs about {} of free space, and there is {}", path.string(),
           human_size(estimate()), human_size(free_bytes));
    }
    std::unique_ptr<ArchiveWriter> fresh = build(path);
    // The plan's sizes are estimates, and the limit is a promise.
    while (policy_.max_is_promised &&
           fresh->size_bytes() > policy_.max_bytes.value_or(UINT64_MAX)) {
      const uint64_t size_bytes = fresh->size_bytes();
      fresh.reset();
      if (profile_bytes_ != 0 && size_bytes > kept_bytes_) {
        fail(ErrorKind::kUnsupported,
             "the profile takes {}, which these sessions do not repay, so the archive would have "
             "{} and pass "
             "the limit; it is unchanged, so compact it without the profile",
             human_size(profile_bytes_), human_size(size_bytes));
      }
      if (!evict_down_to(kept_bytes_ - std::min(size_bytes - *policy_.max_bytes, kept_bytes_)))
        refuse_size(size_bytes);
      decide();
      fresh = build(path);
    }
    warn_of_uncut(*fresh, repository_);
    fresh->copy_permissions_of(path);
    fresh->publish(true);
    report_.bytes_after = fresh->size_bytes();
  }

 private:
  uint64_t estimate() const { return kept_bytes_ + profile_bytes_; }
  bool reduces_evicted() const { return !coding_.codec().keeps_rows && policy_.max_bytes; }

  // This is done again once a session proves damaged, as that one can supersede no other.
  void plan() {
    const Footprint footprint = measure_footprint(archive_, sessions_);
    if (policy_.evicts_damaged) evict_damaged(footprint.unreadable);
    // Copying makes no archive larger, whatever the estimate says.
    kept_bytes_ = std::min(footprint.size_bytes(), archive_.occupied_bytes());
    exact_row_bytes_ = footprint.bytes_by_content()[static_cast<size_t>(Content::kRows)];
    evictions_ = 0;
    if (policy_.max_bytes) {
      order_ =
          eviction_order(archive_, repository_.runtime(), footprint,
                         {.pinned = pinned_, .now_s = now_s(), .is_serving = policy_.is_serving});
      if (!evict_down_to(*policy_.max_bytes) && policy_.max_is_promised) refuse_size(kept_bytes_);
    }
    decide();
  }

  void pass_on_uses(ArchiveWriter& fresh) const {
    const std::map<std::string, Use> passed = inherited_uses(archive_, report_.evicted);
    if (passed.empty()) return;
    fresh.transact([&] {
      for (const auto& [name, use] : passed) {
        if (fresh.find_session(name)) fresh.put_use(name, use);
      }
    });
  }

  // A profile is compressed as it is stored, so only coding it tells its size.
  uint64_t new_profile_bytes() const {
    const CodingOptions options = coding_.options();
    if (options.profile == nullptr || !coding_.codec().keeps_rows) return 0;
    const auto predicts = [&](const StoredPredictor& part) {
      return part.role == PredictorRole::kExact && options.level > 2;
    };
    if (!coding_.is_lossy() &&
        std::ranges::none_of(options.profile->profile().predictors, predicts))
      return 0;
    const ProfileFile needed = needed_part(archive_, *options.profile, coding_.is_lossy());
    if (archive_.find_profile(needed.id())) return 0;
    BlockEncoder encoder;
    uint64_t size_bytes = 0;
    for (size_t p = 0; p < needed.profile().predictors.size(); ++p) {
      ByteView rest = needed.predictor_bytes(p);
      for (const Chunk& chunk : needed.profile().predictors[p].chunks) {
        const ChunkShape shape(ElementType::kBytes, chunk.size_bytes);
        size_bytes += encoder.encode(shape.block(), rest.first(chunk.size_bytes)).size();
        rest = rest.subspan(chunk.size_bytes);
      }
    }
    return size_bytes;
  }

  // Returns false if even the pinned sessions alone are larger. A new profile is not counted, since
  // it may repay itself, and `run` refuses it if it does not.
  bool evict_down_to(uint64_t target_bytes) {
    for (; kept_bytes_ > target_bytes && evictions_ < order_.size(); ++evictions_)
      kept_bytes_ = order_[evictions_].remaining_bytes;
    return kept_bytes_ <= target_bytes;
  }

  // Returns whether any of the sessions was not pinned.
  bool evict_damaged(const std::vector<std::string>& names) {
    const size_t before = damaged_.size();
    for (const std::string& name : names) {
      if (pinned_.contains(name)) continue;
      repository_.notices().warn(fmt::format("'{}' is damaged, and is evicted", name));
      damaged_.push_back({.name = name});
      std::erase_if(sessions_, [&](const SessionEntry& entry) { return entry.name == name; });
    }
    return damaged_.size() != before;
  }

  [[noreturn]] void refuse_size(uint64_t least_bytes) const {
    fail(ErrorKind::kUnsupported, Remedy::kRaiseSizeLimit,
         "the header and the pinned sessions{} take {}, more than the limit of {}",
         reduces_evicted() ? ", with the others' tokens," : "", human_size(least_bytes),
         human_size(*policy_.max_bytes));
  }

  // Returns the sessions that the coding is for, unless it is for all.
  std::optional<std::set<std::string>> names_to_recode() const {
    const bool keeps_rows = coding_.codec().keeps_rows;
    if (keeps_rows && policy_.names.empty()) return std::nullopt;
    std::set<std::string> names;
    if (reduces_evicted()) return names;
    for (const SessionEntry& entry : select_sessions(archive_, policy_.names, false)) {
      if (keeps_rows || !pinned_.contains(entry.name)) names.insert(entry.name);
    }
    return names;
  }

  // Returns whether the session can stay as its tokens, and if so, arranges that.
  bool keep_tokens_of(const std::string& name) {
    const Session session = archive_.read_session(archive_.require_session(name));
    const Conversion conversion =
        conversion_of(archive_, repository_.runtime(), {.options = coding_.options()}, session);
    if (conversion == Conversion::kUnfit || !session.info.tokens) return false;
    recoding_.only->insert(name);
    if (conversion == Conversion::kWanted) report_.reduced.push_back(name);
    return true;
  }

  // Works out what becomes of each session, given the evictions so far.
  void decide() {
    recoding_ = {.options = coding_.options(), .only = names_to_recode()};
    report_ = {.evicted = damaged_,
               .pinned = pinned_.size(),
               .bytes_before = archive_.occupied_bytes(),
               .bytes_after = estimate(),
               .estimated_bytes = estimate(),
               .recodes = coding_.any_given() && !reduces_evicted()};
    for (const Eviction& eviction : std::span(order_).first(evictions_)) {
      if (!reduces_evicted() || !keep_tokens_of(eviction.name)) report_.evicted.push_back(eviction);
    }
    std::set<std::string_view> gone;
    for (const Eviction& eviction : report_.evicted) gone.insert(eviction.name);
    kept_ = sessions_;
    std::erase_if(kept_, [&](const SessionEntry& entry) { return gone.contains(entry.name); });
    report_.kept = kept_.size();
  }

  // An archive may hold several models, so the profile need fit only one session.
  void check_profile() const {
    if (coding_.options().profile == nullptr) return;
    std::string why = "it has no sessions";
    for (const SessionEntry& entry : kept_) {
      survives_damage([&] {
        const Session session = archive_.read_session(entry);
        why = coding_.misfit(session.info.identity, session.layout);
      });
      if (why.empty()) return;
    }
    fail(ErrorKind::kModelMismatch, Remedy::kTrainProfile, "{}",
         coding_.describe_misfit("any session of " + archive_.path().string(), why));
  }

  void warn_of_growth() const {
    const double saving = static_cast<double>(exact_row_bytes_) *
                          (coding_.is_lossy() ? kLeastLossySaving : kLeastExactSaving);
    if (estimate() <= report_.bytes_before + static_cast<uint64_t>(saving)) return;
    repository_.notices().warn(fmt::format(
        "the profile takes {}, which these sessions may not repay, so the archive may grow from {} "
        "to "
        "as much as {}{}",
        human_size(profile_bytes_), human_size(report_.bytes_before), human_size(estimate()),
        estimate() > policy_.max_bytes.value_or(UINT64_MAX)
            ? "; if that passes the limit, nothing is changed"
            : ""));
  }

  std::unique_ptr<ArchiveWriter> build(const std::filesystem::path& path) try {
    while (true) {
      std::unique_ptr<ArchiveWriter> fresh = repository_.draft(path);
      const std::vector<std::string> damaged =
          try_copying(archive_, kept_, *fresh, repository_.runtime(),
                      coding_.any_given() ? &recoding_ : nullptr);
      if (damaged.empty()) {
        pass_on_uses(*fresh);
        if (!archive_.notes().empty())
          fresh->transact([&] { copy_serving_record(archive_, *fresh); });
        return fresh;
      }
      if (!policy_.evicts_damaged || !evict_damaged(damaged)) refuse_damaged(damaged);
      plan();
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kIo) throw;
    fail(ErrorKind::kIo, "{} (compacting needs about {} of free space; the archive is unchanged)",
         error.what(), human_size(estimate()));
  }

  Repository& repository_;
  Archive& archive_;
  const RetentionPolicy& policy_;
  const CodingSpec& coding_;
  std::vector<SessionEntry> sessions_;
  std::set<std::string> pinned_;
  std::vector<Eviction> order_;
  size_t evictions_ = 0;  // This many of the first in `order_` are carried out.
  std::vector<Eviction> damaged_;
  uint64_t kept_bytes_ = 0;
  uint64_t profile_bytes_ = 0;
  uint64_t exact_row_bytes_ = 0;
  std::vector<SessionEntry> kept_;
  Recoding recoding_;
  CompactionReport report_;
};

void check_policy(const RetentionPolicy& policy) {
  const CodingSpec& coding = policy.coding;
  if (policy.in_place && coding.any_given())
    fail(ErrorKind::kInvalidArgument, "recoding writes a new file, and cannot be done in place");
  if (!policy.names.empty() && (!coding.options().codec || policy.max_bytes))
    fail(ErrorKind::kInvalidArgument,
         "sessions can be named only for a change of codec, with no size limit");
  if (policy.max_bytes && coding.codec().keeps_rows && coding.shrinks_rows()) {
    fail(ErrorKind::kInvalidArgument, Remedy::kRecodeBeforeEvicting,
         "eviction goes by the sizes that sessions have now, so with the codec {} more would be "
         "evicted than need be",
         coding.codec().name);
  }
}

}  // namespace

std::set<std::string> RetentionPolicy::pinned_among(Archive& archive,
                                                    std::span<const SessionEntry> sessions) const {
  std::set<std::string> pinned;
  if (!pins.empty()) {
    for (const SessionEntry& entry : select_sessions(archive, pins, true))
      pinned.insert(entry.name);
  }
  for (const SessionEntry& entry : sessions) {
    if (is_pinned && is_pinned(entry.name)) pinned.insert(entry.name);
  }
  return pinned;
}

std::vector<SessionEntry> sessions_to_retain(Archive& archive) {
  archive.check_index();
  std::vector<SessionEntry> sessions = archive.sessions();
  if (archive.health().commits_lost || archive.health().records_lost) {
    fail(ErrorKind::kCorrupt, Remedy::kRepair, "{} has lost records, which compacting would hide",
         archive.path().string());
  }
  return sessions;
}

CompactionReport Repository::plan_compaction(const RetentionPolicy& policy) {
  check_policy(policy);
  return retry_if_freed([&] {
    return policy.in_place ? plan_freeing(read(), policy)
                           : Compaction(*this, read(), policy, true).report();
  });
}

CompactionReport Repository::compact(const RetentionPolicy& policy) {
  check_policy(policy);
  const std::shared_ptr<ArchiveWriter> archive = lock(false);
  if (policy.in_place) {
    if (archive->can_punch_holes()) return evict(*archive, policy);
    fail(ErrorKind::kUnsupported,
         "the file system of {} cannot punch holes, so it can only be compacted into a new file",
         path_.string());
  }
  // Eviction must know of every use. Near a size limit there may be no room to record them.
  try_to_commit_uses(*archive);
  Compaction compaction(*this, *archive, policy, false);
  if (policy.on_plan) policy.on_plan(compaction.report());
  // A copy that was left half done may hold what has been removed since.
  BackgroundCopy::discard(*this);
  compaction.run();
  return compaction.report();
}

}  // namespace kvtrie
