#include "tools/serve/training/trainer.h"

#include <numeric>

#include "codec/train/basis_trainer.h"
#include "format/os/resources.h"
#include "tools/engine/model_runner.h"
#include "tools/engine/module.h"
#include "tools/engine/server/server_engine.h"
#include "tools/engine/stopwatch.h"
#include "tools/library/lossy_conversion.h"
#include "tools/serve/training/training_progress.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

constexpr auto kLookInterval = 100ms;
constexpr auto kPauseInterval = 10ms;
// After a fault that may pass, the next attempt waits from the first of these times to the second.
constexpr Clock::duration kFirstRetryDelay = 5s;
constexpr Clock::duration kLongestRetryDelay = 1h;
// The archive is looked at again after at most this many new tokens while a profile is awaited, and
// otherwise when their number has grown by this part.
constexpr uint64_t kLookTokens = 2048;
constexpr uint64_t kLookPart = 8;
// A trial has up to this many tokens.
constexpr uint32_t kBorrowedTokens = 4608;

// This is the engine's way to the proxy's server.
class LentServer final : public ServerAccess {
 public:
  LentServer(const Trainer::Parts& parts, std::string signature,
             std::function<void()> check_stopping)
      : parts_(parts),
        signature_(std::move(signature)),
        check_stopping_(std::move(check_stopping)) {}

  void with_slot(const std::function<void(const HeldSlot&)>& step) override {
    const auto timed = [&](const HeldSlot& slot) {
      parts_.store.counters.add(Counter::kTrainingSeconds, seconds_for([&] { step(slot); }));
    };
    parts_.backend.lender().take_step(signature_, timed, [&] {
      check_stopping_();
      parts_.executor.post(Borrow{.tokens = kBorrowedTokens});
    });
  }

  std::shared_ptr<SlotFile> create_file(uint64_t bytes) override {
    return parts_.store.archivist.create_file(parts_.store.folder, bytes, false,
                                              [] { return false; }, {});
  }

 private:
  const Trainer::Parts& parts_;
  std::string signature_;
  std::function<void()> check_stopping_;
};

// The trials lie in memory, where that is to be had, so that they do not count against the size
// limit.
std::filesystem::path trial_path() {
  const std::optional<std::filesystem::path> memory = memory_folder();
  return memory ? *memory / scratch_path().filename() : scratch_path();
}

}  // namespace

// This is all that one attempt works with.
struct Trainer::Work {
  const ServedModel& model;
  std::span<const Passage> passages;
  Runtime& runtime;
  TrainingProgress& progress;
  ProbeTraining& training;
};

Trainer::Trainer(StoreOptions options, std::optional<size_t> asked_tokens, const Parts& parts)
    : options_(std::move(options)),
      asked_tokens_(asked_tokens),
      parts_(parts),
      thread_([this] { run(); }) {}

void Trainer::check_stopping() const {
  if (is_stopping_) fail(ErrorKind::kInterrupted, "interrupted");
}

void Trainer::wait_until_quiet() const {
  for (check_stopping(); !parts_.executor.is_quiet(); check_stopping())
    std::this_thread::sleep_for(kPauseInterval);
}

void Trainer::run() {
  lower_thread_priority();
  for (; !is_stopping_; std::this_thread::sleep_for(kLookInterval)) {
    const std::shared_ptr<const ServerTraits> server = parts_.backend.server();
    if (!server) continue;
    if (!state_.model.is_known() || !state_.model.is_same_model(server->model.identity)) {
      state_ = {.model = server->model.identity};
      parts_.store.archivist.collect_exact_rows(false);
    }
    const uint64_t stored_tokens = parts_.store.archivist.stored_tokens();
    if (stored_tokens < state_.due_tokens || Clock::now() < state_.due_at) continue;
    state_.due_tokens = stored_tokens + 1;
    try {
      attend(*server);
      state_.retry_delay = {};
    } catch (const std::exception& error) {
      if (!is_stopping_) put_off(error);
    }
  }
}

// A fault of the server or the disk may pass. Any other would recur until there are other rows to
// train on.
void Trainer::put_off(const std::exception& error) {
  const auto* const ours = dynamic_cast<const Error*>(&error);
  const bool may_pass = ours != nullptr &&
                        (ours->kind() == ErrorKind::kIo || ours->kind() == ErrorKind::kInterrupted);
  state_.retry_delay = std::clamp(2 * state_.retry_delay, kFirstRetryDelay, kLongestRetryDelay);
  state_.due_at = Clock::now() + state_.retry_delay;
  state_.due_tokens = may_pass ? 0
                               : 2 * parts_.store.archivist.stored_tokens() +
                                     std::max<uint64_t>(state_.tokens, kLookTokens);
  if (!may_pass) parts_.store.archivist.collect_exact_rows(false);
  if (dynamic_cast<const FreedError*>(&error) != nullptr) return;
  Counters& counters = parts_.store.counters;
  counters.warn(fmt::format("the exact sessions stay so for now: {}",
                            counters.explain(error.what(), remedy_of(error))));
}

TrainingFacts Trainer::facts_of(Archive& archive, std::span<const Passage> passages) const {
  TrainingFacts facts{.tokens = different_tokens(passages),
                      .occupied_bytes = archive.occupied_bytes(),
                      .limit_bytes = options_.max_bytes,
                      .is_lossy_when_full = options_.is_lossy_when_full,
                      .asked_tokens = asked_tokens_};
  for (const Passage& passage : passages)
    facts.convertible_tokens +=
        may_become_lossy(passage.session.info) ? passage.end - passage.first : 0;
  return facts;
}

void Trainer::attend(const ServerTraits& server) {
  Counters& counters = parts_.store.counters;
  Archivist& archivist = parts_.store.archivist;
  const ServedModel& model = server.model;
  const CellGroup* const rows = server.sample.first_attention();
  const Section section = rows != nullptr ? section_of(*rows) : Section();
  if (!can_be_lossy(section)) {
    state_.due_tokens = UINT64_MAX;
    return counters.warn(fmt::format("the sessions stay exact: {}", kNoLossyRows));
  }
  Runtime runtime(options_.threads);
  runtime.progress.listen({.on_advance = [this](uint64_t) { wait_until_quiet(); }});
  Repository repository(options_.path, runtime, {.profiles = options_.profiles});
  if (!repository.exists()) return;
  const std::shared_ptr<Archive> archive = repository.snapshot();
  std::vector<Passage> passages;
  add_passages(archive, sessions_of(*archive, model.identity), runtime, kMostTrainingTokens,
               passages);
  TrainingFacts facts = facts_of(*archive, passages);
  state_.tokens = facts.tokens;
  const SectionKind kind = SectionKind::of(section);
  facts.width = std::reduce(kind.widths.begin(), kind.widths.end(), size_t{0});
  facts.row_bytes = section.row_bytes();
  const std::optional<Profile> known = options_.coding.find_bases(archive.get(), model.identity);
  if (known) {
    facts.profile_tokens = std::max<size_t>(known->rows, 1);
    facts.profile_bytes = known->size_bytes();
    // The user's own profile is never replaced.
    if (options_.coding.options().profile == nullptr &&
        facts.occupied_bytes > kRetrainingProfiles * facts.profile_bytes)
      facts.lossy_bytes = lossy_row_bytes(*archive);
  }
  const TrainingNeed need = training_need(facts);
  const bool waits = need.kind == TrainingNeed::Kind::kWait;
  if (need.kind == TrainingNeed::Kind::kNoRoom) {
    state_.due_tokens = UINT64_MAX;
    return counters.warn(
        fmt::format("the sessions stay exact: a profile takes up to {}, so --max-size must be "
                    "twice that or more",
                    human_size(BasisTrainer::most_bytes(facts.width))));
  }
  archivist.collect_exact_rows(known && need.kind != TrainingNeed::Kind::kNone);
  if (waits && !std::exchange(state_.has_told_of_waiting, true)) {
    counters.note(fmt::format(
        "sessions are stored exactly until there are {} tokens to train {} on; there are {}",
        need.tokens, known ? "a better profile" : "the lossy codec", facts.tokens));
  }
  state_.due_tokens += waits ? std::min<uint64_t>(need.tokens - facts.tokens, kLookTokens) - 1
                       : known && state_.is_approved ? state_.due_tokens / kLookPart
                                                     : 0;
  const bool checks = known && !state_.is_approved && facts.convertible_tokens != 0 &&
                      facts.tokens >= kLeastPassageTokens;
  if (need.kind != TrainingNeed::Kind::kTrain && !checks) return;

  const auto lent = [&](const RunnerOptions&) {
    return std::make_shared<LentServer>(parts_, server.signature, [this] { check_stopping(); });
  };
  ModelRunner runner(*model.spec, {.server = lent}, runtime, Notices());
  LlamaModel llama(runner.conversation(), runner.context_tokens(), runtime);
  TrainingProgress progress(options_.path, model.identity, kind, parts_.budget);
  ProbeTraining training(llama, passages, progress.journal(), trial_path(), runtime);
  if (need.kind == TrainingNeed::Kind::kTrain) {
    Work work{.model = model,
              .passages = passages,
              .runtime = runtime,
              .progress = progress,
              .training = training};
    return train(work, known.has_value());
  }
  const SampleCheck check = training.check(
      options_.coding.with_profile(options_.coding.load_bases(archive.get(), model.identity))
          .options());
  require_fit(check);
  counters.note(fmt::format("exact sessions may now become lossy: {}", describe(check)));
  approve({.model = model, .size_share = check.size_share});
}

void Trainer::require_fit(const SampleCheck& check) const {
  if (check.divergence.mean_kl > options_.coding.most_divergence(check.divergence.floor_kl))
    fail(ErrorKind::kUnsupported, "{}, and that misses the setting", describe(check));
}

void Trainer::approve(Approval approval) {
  std::future<void> done = parts_.store.archivist.approve(std::move(approval));
  while (done.wait_for(kPauseInterval) != std::future_status::ready) check_stopping();
  done.get();
  state_.is_approved = true;
}

void Trainer::train(Work& work, bool has_profile) {
  Counters& counters = parts_.store.counters;
  const CodingSpec& coding = options_.coding;
  const ModelIdentity& identity = work.model.identity;
  std::optional<ProfileFile> draft = work.progress.read_draft();
  counters.note(fmt::format("{} the lossy codec on {} tokens, whenever the server is idle",
                            draft ? "calibrating" : "training", different_tokens(work.passages)));
  if (coding.has_bound()) require_above_floor(coding.options().max_kl, work.training.floor());
  if (!draft) {
    ProfileTrainer frames(work.model.spec->hints(), work.runtime);
    for (const Passage& passage : work.passages)
      frames.add(*passage.archive, passage.session, passage.session.info.identity.rotation);
    work.training.fit(frames, load_linear_algebra(options_.threads),
                      draft.emplace(identity, different_tokens(work.passages)));
    // The new profile becomes the archive's choice, so it must serve the exact codec as the old one
    // did.
    if (const std::optional<ProfileFile> chosen = load_chosen_profile(
            *work.passages.front().archive, identity, draft->profile().predictors.front().kind))
      draft->add_all(*chosen, PredictorRole::kExact);
    work.progress.keep_draft(*draft);
  }
  const auto profile = std::make_shared<ProfileFile>(std::move(*draft));
  work.training.calibrate(*profile);
  SampleCheck check = work.training.check(coding.with_profile(profile).options());
  if (const double bound = coding.most_divergence(check.divergence.floor_kl);
      check.divergence.mean_kl > bound && bound > check.divergence.floor_kl) {
    lower_aims(*profile, finer_aim(check.divergence, bound));
    check = work.training.check(coding.with_profile(profile).options());
  }
  work.progress.clear();
  require_fit(check);
  counters.note(fmt::format(
      "trained {} profile of {} on {} tokens: {}", has_profile ? "a better" : "a",
      human_size(profile->profile().size_bytes()), profile->profile().rows, describe(check)));
  parts_.store.archivist.collect_exact_rows(false);
  approve({.model = work.model, .new_profile = profile, .size_share = check.size_share});
  state_.has_told_of_waiting = false;
}

}  // namespace kvtrie
