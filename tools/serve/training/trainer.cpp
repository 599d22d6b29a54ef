#include "tools/serve/training/trainer.h"

#include <numeric>

#include "codec/train/basis_trainer.h"
#include "format/os/resources.h"
#include "tools/engine/model_runner.h"
#include "tools/engine/module.h"
#include "tools/engine/server/server_engine.h"
#include "tools/engine/stopwatch.h"
#include "tools/library/lossy_conversion.h"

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
// A profile whose sample was measured by an earlier process is taken to keep this share of the
// rows' bytes.
constexpr double kUsualSizeShare = 0.1;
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
    return parts_.store.archivist.create_file(parts_.store.folder, bytes, true,
                                              [] { return false; }, {});
  }

 private:
  const Trainer::Parts& parts_;
  std::string signature_;
  std::function<void()> check_stopping_;
};

bool has_been_converted(Archive& archive, std::span<const SessionEntry> sessions) {
  return std::ranges::any_of(sessions, [&](const SessionEntry& entry) {
    const SessionInfo info = archive.read_info(entry);
    return info.is_lossy() && info.labels.contains(kMayBecomeLossyLabel);
  });
}

// The trials lie in memory, where that is to be had, so that they do not count against the size
// limit.
std::filesystem::path trial_path() {
  const std::optional<std::filesystem::path> memory = memory_folder();
  return memory ? *memory / scratch_path().filename() : scratch_path();
}

}  // namespace

Trainer::Trainer(StoreOptions options, const TrainingOptions& training, const Parts& parts)
    : options_(std::move(options)),
      training_(training),
      parts_(parts),
      thread_([this] { run(); }) {}

void Trainer::check_stopping() const {
  if (is_stopping_) fail(ErrorKind::kInterrupted, "interrupted");
  if (read_file_ &&
      !local_file_system().status(options_.path).value_or(FileStatus()).is_same_file(*read_file_))
    throw FreedError(options_.path);
}

void Trainer::wait_until_quiet() const {
  for (check_stopping(); !parts_.executor.is_quiet(); check_stopping())
    std::this_thread::sleep_for(kPauseInterval);
}

void Trainer::run() {
  lower_thread_priority();
  for (; !is_stopping_; std::this_thread::sleep_for(kLookInterval)) {
    const std::shared_ptr<const ServerTraits> server = parts_.backend.server();
    if (!server || parts_.is_held) continue;
    if (!state_.model.is_known() || !state_.model.is_same_model(server->model.identity)) {
      parts_.store.archivist.collect_exact_rows(state_.model, false);
      state_ = {.model = server->model.identity};
      progress_.reset();
      progress_ = std::make_unique<TrainingProgress>(
          options_.path, parts_.budget,
          training_.has_other_models ? std::optional(state_.model.key()) : std::nullopt);
    }
    const uint64_t stored_tokens = parts_.store.archivist.stored_tokens();
    if (stored_tokens < state_.due_tokens || Clock::now() < state_.due_at) continue;
    state_.due_tokens = stored_tokens + 1;
    read_file_.reset();
    try {
      attend(*server);
      state_.retry_delay = {};
    } catch (const std::exception& error) {
      if (!is_stopping_) put_off(error);
    }
  }
  // A model that has been unloaded must not keep the others' sessions from becoming lossy.
  if (training_.has_other_models) parts_.store.archivist.collect_exact_rows(state_.model, false);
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
  if (!may_pass) parts_.store.archivist.collect_exact_rows(state_.model, false);
  if (dynamic_cast<const FreedError*>(&error) != nullptr) return;
  Counters& counters = parts_.store.counters;
  counters.warn(fmt::format("the exact sessions stay so for now: {}",
                            counters.explain(error.what(), remedy_of(error))));
}

TrainingFacts Trainer::facts_of(Archive& archive, const Section& rows,
                                std::span<const Passage> passages,
                                const std::optional<Profile>& known) {
  const SectionKind kind = SectionKind::of(rows);
  TrainingFacts facts{.width = std::reduce(kind.widths.begin(), kind.widths.end(), size_t{0}),
                      .row_bytes = rows.row_bytes(),
                      .tokens = different_tokens(passages),
                      .occupied_bytes = archive.occupied_bytes(),
                      .limit_bytes = options_.max_bytes,
                      .has_evicted = parts_.store.counters.value(Counter::kEvictions) != 0,
                      .is_lossy_when_full = options_.is_lossy_when_full,
                      .asked_tokens = training_.asked_tokens};
  uint64_t file_bytes = 0;
  uint64_t file_tokens = 1;
  for (const Passage& passage : passages) {
    facts.convertible_tokens +=
        may_become_lossy(passage.session.info) ? passage.end - passage.first : 0;
    file_bytes += passage.session.info.source_bytes;
    file_tokens += passage.tokens.size();
  }
  facts.token_bytes = state_.token_bytes = std::max(state_.token_bytes, file_bytes / file_tokens);
  state_.tokens = facts.tokens;
  if (!known) return facts;
  facts.profile_tokens = std::max<size_t>(known->rows, 1);
  facts.profile_bytes = known->size_bytes();
  // The user's own profile is never replaced.
  if (options_.coding.options().profile == nullptr &&
      facts.occupied_bytes > kRetrainingProfiles * facts.profile_bytes)
    facts.lossy_bytes = lossy_row_bytes(archive);
  return facts;
}

bool Trainer::announce(const TrainingNeed& need, const TrainingFacts& facts) {
  using Kind = TrainingNeed::Kind;
  Counters& counters = parts_.store.counters;
  const bool has_profile = facts.profile_tokens != 0;
  parts_.store.archivist.collect_exact_rows(state_.model, has_profile && need.kind != Kind::kNone);
  if (need.kind == Kind::kNoRoom) {
    state_.due_tokens = UINT64_MAX;
    counters.warn(
        fmt::format("the sessions stay exact: a profile takes up to {}, so --max-size must be "
                    "twice that or more",
                    human_size(most_basis_bytes(facts.width))));
  } else if (need.kind == Kind::kWait) {
    state_.due_tokens += std::min<uint64_t>(need.tokens - facts.tokens, kLookTokens) - 1;
    if (!std::exchange(state_.has_told_of_waiting, true)) {
      counters.note(fmt::format(
          "sessions are stored exactly until there are {} tokens to train {} on; there are {}",
          need.tokens, has_profile ? "a better profile" : "the lossy codec", facts.tokens));
    }
  } else if (need.kind == Kind::kNone) {
    progress_->clear();
    state_.due_tokens += state_.due_tokens / kLookPart;
  }
  return need.kind != Kind::kNoRoom;
}

void Trainer::attend(const ServerTraits& server) {
  Counters& counters = parts_.store.counters;
  const ServedModel& model = server.model;
  const CellGroup* const group = server.sample.first_attention();
  const Section rows = group != nullptr ? section_of(*group) : Section();
  if (!can_be_lossy(rows)) {
    state_.due_tokens = UINT64_MAX;
    return counters.warn(fmt::format("the sessions stay exact: {}", kWhatCanBeLossy));
  }
  Runtime runtime(options_.threads);
  Repository repository(options_.path, runtime, {.profiles = options_.profiles});
  if (!repository.exists()) return;
  const std::shared_ptr<void> deferral = parts_.store.archivist.defer_freeing();
  const std::shared_ptr<Archive> archive = repository.snapshot();
  read_file_ = archive->file().status();
  const std::vector<SessionEntry> sessions = sessions_of(*archive, model.identity);
  const std::optional<Profile> known = options_.coding.find_bases(archive.get(), model.identity);
  // This must not wait for the server to be idle, since a full archive would evict exact sessions
  // meanwhile.
  if (known && !state_.is_approved && has_been_converted(*archive, sessions))
    approve({.model = model, .size_share = kUsualSizeShare});
  runtime.progress.listen({.on_advance = [this](uint64_t) { wait_until_quiet(); }});
  std::vector<Passage> passages;
  add_passages(archive, sessions, runtime, kMostTrainingTokens, passages);
  const TrainingFacts facts = facts_of(*archive, rows, passages, known);
  const TrainingNeed need = training_need(facts);
  const bool trains = need.kind == TrainingNeed::Kind::kTrain;
  const bool checks = known && !state_.is_approved && facts.convertible_tokens != 0 &&
                      facts.tokens >= kLeastPassageTokens;
  if (!announce(need, facts) || (!trains && !checks)) return;

  const auto lent = [&](const RunnerOptions&) {
    return std::make_shared<LentServer>(parts_, server.signature, [this] { check_stopping(); });
  };
  ModelRunner runner(*model.spec, {.server = lent}, runtime, Notices());
  if (trains)
    counters.note(fmt::format("training the lossy codec on {} tokens, whenever the server is idle",
                              facts.tokens));
  LlamaModel llama(runner.conversation(), runner.context_tokens(), runtime);
  Journal journal = progress_->journal(model.identity, SectionKind::of(rows));
  ProbeTraining training(llama, passages, journal, trial_path(), runtime);
  if (trains) return train(model, passages, training, runtime, known.has_value());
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
  const std::optional<FileStatus> read_file = std::exchange(read_file_, std::nullopt);
  std::future<void> done = parts_.store.archivist.approve(std::move(approval));
  while (done.wait_for(kPauseInterval) != std::future_status::ready) check_stopping();
  done.get();
  state_.is_approved = true;
  read_file_ = read_file;
}

void Trainer::train(const ServedModel& model, std::span<const Passage> passages,
                    ProbeTraining& training, Runtime& runtime, bool has_profile) {
  const CodingSpec& coding = options_.coding;
  if (coding.has_bound()) require_above_floor(coding.options().max_kl, training.floor());
  std::optional<ProfileFile> draft = progress_->read_draft(model.identity);
  if (draft)
    parts_.store.counters.note("the profile was fitted before, and is only calibrated now");
  if (!draft) {
    ProfileTrainer frames(model.spec->hints(), runtime);
    for (const Passage& passage : passages)
      frames.add(*passage.archive, passage.session, passage.session.info.identity.rotation);
    training.fit(frames, load_linear_algebra(options_.threads),
                 draft.emplace(model.identity, different_tokens(passages)));
    // The new profile becomes the archive's choice, so it must serve the exact codec as the old one
    // did.
    const SectionKind kind = draft->profile().predictors.front().kind;
    if (const std::optional<ProfileFile> chosen =
            load_chosen_profile(*passages.front().archive, model.identity, kind))
      draft->add_all(*chosen, PredictorRole::kExact);
    progress_->keep_draft(*draft);
  }
  const auto profile = std::make_shared<ProfileFile>(std::move(*draft));
  training.calibrate(*profile, model.spec->state_shape());
  SampleCheck check = training.check(coding.with_profile(profile).options());
  const auto bound = [&] { return coding.most_divergence(check.divergence.floor_kl); };
  if (check.divergence.mean_kl > bound() && bound() > check.divergence.floor_kl) {
    lower_aims(*profile, finer_aim(check.divergence, bound()));
    check = training.check(coding.with_profile(profile).options());
  }
  if (check.divergence.mean_kl > bound()) progress_->clear();
  require_fit(check);
  approve({.model = model, .new_profile = profile, .size_share = check.size_share});
  progress_->clear();
  state_.has_told_of_waiting = false;
  parts_.store.counters.note(fmt::format(
      "trained {} profile of {} on {} tokens: {}", has_profile ? "a better" : "a",
      human_size(profile->profile().size_bytes()), profile->profile().rows, describe(check)));
}

}  // namespace kvtrie
