#include "tools/cli/flags/coding_flags.h"
#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"
#include "tools/engine/training/llama_model.h"
#include "tools/engine/training/probe_training.h"

namespace kvtrie {
namespace {

class Compact final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [NAME...]", 1, SIZE_MAX,
            "Writes the archive anew, without anything of removed or replaced sessions, verifies "
            "that copy,\n"
            "and puts it in the old one's place. It needs free space for the copy. Readers go on "
            "meanwhile.\n"
            "--max-size evicts superseded turns first, and then the sessions whose loss costs the "
            "least\n"
            "prefill for each byte that it frees, given how often and how lately they were used.\n"
            "With --codec, --profile or --level it also recodes the exact rows; --codec takes only "
            "the\n"
            "named sessions, if any are. With --max-size, --codec tokens keeps the tokens of those "
            "that\n"
            "would be evicted. With --server or --upstream, --codec lossy first measures a sample.",
            "kvtrie compact chats.kvt --max-size 20G --pin manual --dry-run"};
  }

  void declare(Options& options) override {
    options.value(
        "max-size", "SIZE",
        [this](const std::string& word) { policy_.max_bytes = parse_size(word, "--max-size"); },
        "evict sessions until the archive is no larger");
    options.values(
        "pin", "NAME", [this](const std::string& name) { policy_.pins.push_back(name); },
        "never evict this session, or reduce it to its tokens");
    options.flag("in-place", policy_.in_place,
                 "punch holes in the file and copy nothing; release 1.0 then cannot open it");
    options.flag("dry-run", dry_run_, "show the plan, and change nothing");
    coding_.declare(options);
    engine_.declare_model(options);
  }

  void run(Operands operands, Context& context) override {
    engine_.resolve(context);
    engine_.prepare_for_trials();
    policy_.coding = coding_.load(context, engine_.load(context, false).model());
    policy_.names.assign(operands.begin() + 1, operands.end());
    policy_.on_plan = [&](const CompactionReport& plan) {
      if (!context.wants_json() && !policy_.coding.shrinks_rows() && !policy_.in_place)
        context.note(fmt::format("compacting needs {} {} of free space", extent_of(plan),
                                 human_size(plan.estimated_bytes)));
    };
    Repository& repository = context.open(operands[0]);
    if (policy_.coding.is_lossy() && engine_.names_server()) check_sample(repository, context);
    const CompactionReport report =
        dry_run_ ? repository.plan_compaction(policy_) : repository.compact(policy_);
    context.wants_json() ? print_json(report, context) : print_text(report, context);
    if (!dry_run_ && report.recodes && policy_.coding.options().effort() != Effort::kQuick &&
        (repository.read().features() & kQuickFeature) != 0) {
      context.note(
          "some rows stay in quick blocks, which release 1.0 cannot read; lossy rows are never "
          "coded again");
    }
  }

 private:
  // The estimate is of the rows as they are coded now.
  std::string_view extent_of(const CompactionReport& report) const {
    const int level = policy_.coding.options().level;
    return !report.recodes || level == 2 ? "about" : level == 1 ? "at least" : "less than";
  }

  void check_sample(Repository& repository, Context& context) {
    constexpr size_t kSampledTokens = 32768;
    const std::shared_ptr<Archive> archive = repository.snapshot();
    const ModelIdentity& identity = engine_.model().identity();
    policy_.coding.check_bases(archive.get(), identity, "the sample");
    std::vector<SessionEntry> sessions = sessions_of(*archive, identity);
    std::erase_if(sessions, [&](const SessionEntry& entry) {
      return !policy_.names.empty() && std::ranges::count(policy_.names, entry.name) == 0;
    });
    std::vector<Passage> passages;
    add_passages(archive, sessions, context.runtime(), kSampledTokens, passages);
    if (different_tokens(passages) < kLeastPassageTokens)
      return context.warn("nothing is measured, as the model's exact sessions have too few tokens");
    ModelRunner& runner = engine_.runner();
    LlamaModel model(runner.conversation(), runner.context_tokens(), context.runtime());
    Journal journal;
    const CodingSpec coding =
        policy_.coding.with_profile(policy_.coding.load_bases(archive.get(), identity));
    const SampleCheck check =
        ProbeTraining(model, passages, journal, scratch_path(), context.runtime())
            .check(coding.options());
    context.progress().end();
    if (check.divergence.mean_kl > coding.most_divergence(check.divergence.floor_kl))
      fail(ErrorKind::kUnsupported, Remedy::kAllowMoreDivergence,
           "{}; that misses the setting, so nothing was changed", describe(check));
    context.note(describe(check));
  }

  void print_json(const CompactionReport& report, Context& context) const {
    Json evicted = Json::array();
    for (const Eviction& eviction : report.evicted) evicted.push_back(eviction.name);
    context.print_json({{"evicted", evicted},
                        {"moved", report.reduced},
                        {"sessions_kept", report.kept},
                        {"bytes_before", report.bytes_before},
                        {"archive_bytes", report.bytes_after},
                        {"free_bytes_needed", report.estimated_bytes},
                        {"dry_run", dry_run_}});
  }

  void print_text(const CompactionReport& report, Context& context) const {
    for (const Eviction& eviction : report.evicted) {
      context.print(
          printable(fmt::format("{} '{}'{}, freeing {}", dry_run_ ? "Would evict" : "Evicted",
                                eviction.name, eviction.superseded ? " (superseded)" : "",
                                human_size(eviction.freed_bytes))) +
          "\n");
    }
    for (const std::string& name : report.reduced)
      context.report(
          fmt::format("{} only the tokens of '{}'", dry_run_ ? "Would keep" : "Kept", name));
    const std::string kept = counted(report.kept, "session");
    const std::string before = human_size(report.bytes_before);
    const std::string after = human_size(report.bytes_after);
    context.report(dry_run_
                       ? fmt::format("Would keep {} and go from {} to {} {}{}", kept, before,
                                     extent_of(report), after,
                                     policy_.in_place ? "" : ", which is the free space needed")
                       : fmt::format("Kept {} and went from {} to {}", kept, before, after));
  }

  RetentionPolicy policy_;
  bool dry_run_ = false;
  CodingFlags coding_;
  EngineFlags engine_;
};

}  // namespace

std::unique_ptr<Command> make_compact() { return std::make_unique<Compact>(); }

}  // namespace kvtrie
