#include <algorithm>

#include "tools/cli/names.h"
#include "tools/cli/new_archive.h"
#include "tools/cli/report/conversions.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"
#include "tools/library/eviction.h"

namespace kvtrie {
namespace {

// The sessions to keep, as eviction takes more and more of them.
class Plan {
 public:
  Plan(std::vector<SessionEntry> sessions, uint64_t size_bytes, std::vector<Eviction> order)
      : kept_(std::move(sessions)), size_bytes_(size_bytes), order_(std::move(order)) {}

  // False if even the pinned sessions alone are larger.
  bool shrink_to(uint64_t target_bytes) {
    std::set<std::string> names;
    for (; size_bytes_ > target_bytes && evicted_ < order_.size(); ++evicted_) {
      names.insert(order_[evicted_].name);
      size_bytes_ = order_[evicted_].remaining_bytes;
    }
    std::erase_if(kept_, [&](const SessionEntry& entry) { return names.contains(entry.name); });
    return size_bytes_ <= target_bytes;
  }

  const std::vector<SessionEntry>& kept() const { return kept_; }
  std::span<const Eviction> evicted() const { return std::span(order_).first(evicted_); }
  uint64_t size_bytes() const { return size_bytes_; }

 private:
  std::vector<SessionEntry> kept_;
  uint64_t size_bytes_;
  std::vector<Eviction> order_;
  size_t evicted_ = 0;
};

// What becomes of the sessions under a plan.
struct Outcome {
  std::vector<SessionEntry> kept;
  std::vector<Eviction> evicted;
  std::vector<std::string> moved;  // to the tokens codec, in place of being evicted
  Recoding recoding;
};

class Compact final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [NAME...]", 1, SIZE_MAX,
            "Writes the archive anew, without anything of removed or replaced sessions, verifies "
            "that copy,\n"
            "and puts it in the old one's place. It needs free space for the copy. Readers go on "
            "meanwhile.\n"
            "--max-size evicts superseded turns first, then the sessions that save the least "
            "prefill, were\n"
            "resumed least often and longest ago, for each byte that only they hold.\n"
            "With --codec, --profile or --level it also recodes the exact rows; --codec takes only "
            "the\n"
            "named sessions, if any are. With --max-size, --codec tokens keeps the tokens of those "
            "that\n"
            "would be evicted.",
            "kvtrie compact chats.kvt --max-size 20G --pin manual --dry-run"};
  }

  void declare(Options& options) override {
    options.value(
        "max-size", "SIZE",
        [this](const std::string& word) { max_bytes_ = parse_size(word, "--max-size"); },
        "evict sessions until the archive is no larger");
    options.values(
        "pin", "NAME", [this](const std::string& name) { pins_.push_back(name); },
        "never evict this session, or reduce it to its tokens");
    options.flag("dry-run", dry_run_, "show the plan, and change nothing");
    coding_.declare(options);
    model_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    // The new file must take the place of a link's target, not of the link.
    std::error_code error;
    const std::string path = std::filesystem::is_symlink(operands[0], error)
                                 ? std::filesystem::canonical(operands[0], error).string()
                                 : operands[0];
    const Operands names = operands.subspan(1);
    model_.load(context);
    coding_.load(context, model_.identity());
    if (!names.empty() && (!coding_.options().codec || max_bytes_ != UINT64_MAX))
      fail(ErrorKind::kInvalidArgument, "names are for --codec, and not for --max-size");
    const bool shrinks = coding_.codec() != Codec::kExact;
    // Eviction goes by the sizes that sessions have now.
    if (shrinks && !to_tokens() && max_bytes_ != UINT64_MAX)
      fail(ErrorKind::kInvalidArgument,
           "run --codec {} first and --max-size afterwards, or more would be evicted than need "
           "be",
           traits(coding_.codec()).name);
    Archive& archive = dry_run_ ? context.read(operands[0]) : context.write(operands[0], false);
    const uint64_t bytes_before = archive.file().size();
    Plan plan = make_plan(archive, context);
    check_profile(archive, plan);
    Outcome outcome = outcome_of(archive, plan, names, context);
    if (coding_.any_given())
      announce_conversions(archive, outcome.kept, outcome.recoding, coding_, dry_run_, context);
    if (dry_run_) return report(plan, outcome, bytes_before, plan.size_bytes(), context);

    const uint64_t free_bytes = context.files().free_bytes_beside(path);
    if (free_bytes < plan.size_bytes() && !shrinks) {
      fail(ErrorKind::kIo,
           "compacting {} needs about {} of free space, and there is {}; free some, or give a "
           "smaller --max-size",
           path, human_size(plan.size_bytes()), human_size(free_bytes));
    }
    if (!context.wants_json() && !shrinks)
      context.note(
          fmt::format("compacting needs about {} of free space", human_size(plan.size_bytes())));
    std::unique_ptr<ArchiveWriter> fresh = build(archive, plan, outcome, path, context);
    // The plan's sizes are estimates, and the limit is a promise.
    while (fresh->size_bytes() > max_bytes_) {
      const uint64_t excess = fresh->size_bytes() - max_bytes_;
      fresh.reset();
      if (!plan.shrink_to(plan.size_bytes() - std::min(excess, plan.size_bytes())))
        refuse_size(max_bytes_ + excess);
      outcome = outcome_of(archive, plan, names, context);
      fresh = build(archive, plan, outcome, path, context);
    }
    warn_of_uncut(*fresh, context);
    fresh->copy_permissions_of(path);
    fresh->publish(true);
    report(plan, outcome, bytes_before, fresh->size_bytes(), context);
  }

 private:
  [[noreturn]] void refuse_size(uint64_t least_bytes) const {
    fail(ErrorKind::kUnsupported,
         "the header and the pinned sessions{} take {}, more than --max-size {}; raise it, or pin "
         "fewer",
         to_tokens() ? ", with the others' tokens," : "", human_size(least_bytes),
         human_size(max_bytes_));
  }

  Plan make_plan(Archive& archive, Context& context) const {
    archive.check_index();
    std::vector<SessionEntry> sessions = archive.sessions();
    if (archive.health().commits_lost || archive.health().records_lost) {
      fail(ErrorKind::kCorrupt,
           "{} has lost records, which compacting would hide; run `kvtrie repair`",
           archive.path().string());
    }
    std::set<std::string> pinned;
    if (!pins_.empty()) {
      for (const SessionEntry& entry : select_sessions(archive, pins_, true))
        pinned.insert(entry.name);
    }
    const Footprint footprint = measure_footprint(archive, sessions);
    // Compacting does not make an archive larger, whatever the estimate says.
    const uint64_t size_bytes = std::min(footprint.size_bytes(), archive.size_bytes());
    Plan plan(std::move(sessions), size_bytes,
              max_bytes_ == UINT64_MAX
                  ? std::vector<Eviction>()
                  : eviction_order(archive, context.runtime(), footprint, pinned, now_s()));
    if (!plan.shrink_to(max_bytes_)) refuse_size(plan.size_bytes());
    return plan;
  }

  // An archive may hold several models, so the profile need fit only one session.
  void check_profile(Archive& archive, const Plan& plan) const {
    if (coding_.options().profile == nullptr) return;
    std::string why = "it has no sessions";
    for (const SessionEntry& entry : plan.kept()) {
      survives_damage([&] {
        const Session session = archive.read_session(entry);
        why = coding_.misfit(session.info.identity, session.layout);
      });
      if (why.empty()) return;
    }
    coding_.refuse("any session of " + archive.path().string(), why);
  }

  bool moves_evicted() const { return to_tokens() && max_bytes_ != UINT64_MAX; }
  bool to_tokens() const { return !traits(coding_.codec()).keeps_rows; }

  Outcome outcome_of(Archive& archive, const Plan& plan, Operands names, Context& context) const {
    Outcome outcome{.kept = plan.kept(), .recoding = {.options = coding_.options()}};
    std::optional<std::set<std::string>>& only = outcome.recoding.only;
    if (!moves_evicted() && (!names.empty() || to_tokens())) {
      only.emplace();
      for (const SessionEntry& entry : select_sessions(archive, names, false)) {
        if (!to_tokens() || std::ranges::count(pins_, entry.name) == 0) only->insert(entry.name);
      }
    }
    if (moves_evicted()) only.emplace();
    for (const Eviction& eviction : plan.evicted()) {
      const SessionEntry entry = archive.require_session(eviction.name);
      if (!moves_evicted()) {
        outcome.evicted.push_back(eviction);
        continue;
      }
      const Session session = archive.read_session(entry);
      const Conversion conversion =
          conversion_of(archive, context.runtime(), {.options = coding_.options()}, session);
      if (conversion == Conversion::kUnfit || !session.info.tokens) {
        outcome.evicted.push_back(eviction);
        continue;
      }
      outcome.kept.push_back(entry);
      only->insert(entry.name);
      if (conversion == Conversion::kWanted) outcome.moved.push_back(entry.name);
    }
    return outcome;
  }

  std::unique_ptr<ArchiveWriter> build(Archive& archive, const Plan& plan, const Outcome& outcome,
                                       const std::string& path, Context& context) const try {
    return build_archive(archive, outcome.kept, path, context,
                         coding_.any_given() ? &outcome.recoding : nullptr);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kIo) throw;
    fail(ErrorKind::kIo, "{} (compacting needs about {} of free space; the archive is unchanged)",
         error.what(), human_size(plan.size_bytes()));
  }

  void report(const Plan& plan, const Outcome& outcome, uint64_t bytes_before, uint64_t bytes_after,
              Context& context) const {
    Json evicted = Json::array();
    for (const Eviction& eviction : outcome.evicted) {
      evicted.push_back(eviction.name);
      if (context.wants_json()) continue;
      context.print(
          printable(fmt::format("{} '{}'{}, freeing {}", dry_run_ ? "Would evict" : "Evicted",
                                eviction.name, eviction.superseded ? " (superseded)" : "",
                                human_size(eviction.freed_bytes))) +
          "\n");
    }
    for (const std::string& name : outcome.moved)
      context.report(
          fmt::format("{} only the tokens of '{}'", dry_run_ ? "Would keep" : "Kept", name));
    if (context.wants_json()) {
      context.print_json({{"evicted", evicted},
                          {"moved", outcome.moved},
                          {"sessions_kept", outcome.kept.size()},
                          {"bytes_before", bytes_before},
                          {"archive_bytes", bytes_after},
                          {"free_bytes_needed", plan.size_bytes()},
                          {"dry_run", dry_run_}});
    }
    const std::string kept = counted(outcome.kept.size(), "session");
    context.report(
        dry_run_ ? fmt::format(
                       "Would keep {} and go from {} to {} {}, which is the free space needed",
                       kept, human_size(bytes_before),
                       coding_.codec() != Codec::kExact && !moves_evicted() ? "less than" : "about",
                       human_size(bytes_after))
                 : fmt::format("Kept {} and went from {} to {}", kept, human_size(bytes_before),
                               human_size(bytes_after)));
  }

  uint64_t max_bytes_ = UINT64_MAX;
  std::vector<std::string> pins_;
  bool dry_run_ = false;
  CodingFlags coding_;
  ModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_compact() { return std::make_unique<Compact>(); }

}  // namespace kvtrie
