#include "tools/serve/store/archivist.h"

#include "format/os/resources.h"
#include "tools/library/lossy_conversion.h"
#include "tools/serve/store/slot_thinner.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

// Each waiting slot holds a descriptor, and usually memory.
constexpr size_t kMostWaiting = 32;
// Another writer is waited for in steps of this. At the end it gets the longer time, as systemd
// allows a service 90 seconds to stop.
constexpr auto kWriterInterval = 100ms;
constexpr auto kWriterTimeoutAtExit = 25s;
// Another proxy holds the lock only briefly, so the user hears of a writer after this many waits.
constexpr int kQuietWaits = 10;

// Each writing of the serving record is a commit, so it waits this long for more.
constexpr auto kRecordDelay = 5s;

// A slot that fails for an I/O error is tried this often, this long apart.
constexpr int kMostAttempts = 3;
constexpr auto kRetryDelay = 1s;
// A slot file waits for room in steps of this, for as long as a request may wait for housekeeping,
// or else for as long as evicting from a very large archive may take.
constexpr auto kRoomInterval = 2ms;
constexpr auto kUrgentRoomTimeout = 60ms;
constexpr auto kRoomTimeout = 10s;

// Until a save has shown better, rows are taken to keep their size, or this share of it if the
// codec shrinks them. The estimate rises at once, and falls by this factor with each save.
constexpr double kShrunkShare = 0.25;
constexpr double kShareDecay = 0.9;
// A save that has outgrown its room is taken to need this many times as much.
constexpr double kEstimateGrowth = 1.4;
// This many of the latest sessions are remembered as stored, which is more than the scheduler has
// copies of.
constexpr size_t kMostRemembered = 256;
// A file that is larger than this part of the limit may well be refused.
constexpr uint64_t kSafePart = 4;
// A save also adds its records, and the changed nodes of the index.
constexpr uint64_t kRecordBytes = 16 << 10;

// The latest sessions stay exact while they have no more than this part of the limit, or the second
// part while rows are being collected for training.
constexpr uint64_t kExactPart = 10;
constexpr uint64_t kCollectedPart = 3;
// A conversion takes this many times the bytes that are to be freed, since the lossy rows need some
// of them.
constexpr double kConvertedFactor = 1.2;

uint64_t scaled(uint64_t bytes, double factor) {
  return static_cast<uint64_t>(static_cast<double>(bytes) * factor) + kRecordBytes;
}

}  // namespace

Archivist::Archivist(StoreOptions options, DiskBudget& budget, SlotFolder& folder,
                     Counters& counters)
    : options_(std::move(options)),
      budget_(budget),
      counters_(counters),
      runtime_(options_.threads),
      repository_(options_.path, runtime_, options_.repository_options(counters)),
      space_(repository_, budget, counters, [this] { return is_out_of_time(); }),
      converter_(repository_, space_, folder, options_.coding, counters),
      thread_([this] { run(); }) {
  std::unique_lock lock(mutex_);
  woken_.wait(lock, [&] { return has_looked_; });
}

Archivist::~Archivist() { finish(); }

void Archivist::store(SavedSlot saved) {
  const std::scoped_lock lock(mutex_);
  std::erase(stored_, saved.name);
  waiting_.push_back(std::move(saved));
  woken_.notify_all();
}

std::shared_ptr<SlotFile> Archivist::waiting_file(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(waiting_.rbegin(), waiting_.rend(), name, &SavedSlot::name);
  return found != waiting_.rend() ? found->file : nullptr;
}

bool Archivist::has_stored(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count(stored_, name) != 0;
}

bool Archivist::may_lose(const std::string& name, uint64_t file_bytes) {
  const bool is_stored = has_stored(name);
  const std::scoped_lock lock(mutex_);
  return !is_stored && (has_failed_lately_ || file_bytes > budget_.max_bytes() / kSafePart);
}

void Archivist::wait_until_stored() {
  std::unique_lock lock(mutex_);
  while (!waiting_.empty() && (woken_.wait_for(lock, kUrgentRoomTimeout, [&] {
    return waiting_.empty();
  }) || is_storing_)) {
  }
}

void Archivist::note_use(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  ++uses_[name];
}

std::shared_ptr<SlotFile> Archivist::create_file(SlotFolder& folder, uint64_t bytes, bool is_sure,
                                                 const std::function<bool()>& is_urgent,
                                                 const Abandoned& is_abandoned) {
  Clock::duration waited{};
  for (bool has_asked = false;;) {
    std::unique_lock lock(mutex_);
    const size_t waiting = waiting_.size();
    const bool was_storing = is_storing_;
    lock.unlock();
    // Storing the earlier saves may take a copy of the archive, so this one leaves room for that.
    const bool must_wait = waiting >= kMostWaiting ||
                           ((waiting != 0 || was_storing) && budget_.would_crowd_copy(bytes));
    if (std::shared_ptr<SlotFile> file = must_wait ? nullptr : folder.create(bytes)) return file;
    // The files that are waiting will soon be gone, so nothing is evicted on their account.
    if (!has_asked && is_sure && waiting == 0 && !was_storing && budget_.demand_room(bytes)) {
      lock.lock();
      has_asked = wants_tidying_ = true;
      woken_.notify_all();
      lock.unlock();
    }
    if (is_abandoned && is_abandoned()) fail(ErrorKind::kInterrupted, "interrupted");
    if (waited > (is_urgent() ? Clock::duration(kUrgentRoomTimeout) : kRoomTimeout) ||
        (!has_asked && waiting == 0 && !was_storing)) {
      if (waiting >= kMostWaiting)
        fail(ErrorKind::kIo, "{} earlier saves are still waiting to be stored", waiting);
      fail(ErrorKind::kUnsupported,
           "--max-size leaves no room for a slot file of up to {}; raise it, or give a --slot-dir "
           "on another disk",
           human_size(bytes));
    }
    const Clock::time_point start = Clock::now();
    std::this_thread::sleep_for(kRoomInterval);
    if (!is_storing_) waited += Clock::now() - start;
  }
}

void Archivist::record(const ServingRecord& more) {
  const std::scoped_lock lock(mutex_);
  record_.add(more);
  if (record_due_) return;
  record_due_ = Clock::now() + kRecordDelay;
  woken_.notify_all();
}

ServingRecord Archivist::unwritten_record() {
  std::unique_lock lock(mutex_);
  woken_.wait(lock, [&] { return !is_writing_record_; });
  return record_;
}

void Archivist::flush(const Abandoned& is_abandoned) {
  std::unique_lock lock(mutex_);
  if (record_due_) record_due_ = Clock::now();
  woken_.notify_all();
  while ((!waiting_.empty() || record_due_ || is_writing_record_) && !is_abandoned())
    woken_.wait_for(lock, kWriterInterval);
}

// What cannot be written is kept for the next time. Any lasting trouble is reported by the saves.
void Archivist::write_record(std::unique_lock<std::mutex>& lock) {
  ServingRecord unwritten = std::exchange(record_, {});
  record_due_.reset();
  is_writing_record_ = true;
  lock.unlock();
  bool is_busy = false;
  try {
    if (repository_.exists()) {
      const std::shared_ptr<ArchiveWriter> archive = lock_now(repository_);
      ServingRecord all = ServingRecord::read(*archive);
      all.add(unwritten);
      all.price_restores();
      space_.append(*archive, [&] { archive->transact([&] { all.write(*archive); }); });
      unwritten = {};
    }
  } catch (const ArchiveBusy&) {
    is_busy = true;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
  lock.lock();
  unwritten.add(record_);
  record_ = std::move(unwritten);
  if (is_busy) record_due_ = Clock::now() + kWriterInterval;
  is_writing_record_ = false;
  woken_.notify_all();
}

bool Archivist::is_collecting(const ModelIdentity& model) {
  const std::scoped_lock lock(mutex_);
  return collected_models_.contains(model.key());
}

void Archivist::collect_exact_rows(const ModelIdentity& model, bool collects) {
  const std::scoped_lock lock(mutex_);
  const bool was_collecting = collected_models_.erase(model.key()) != 0;
  if (collects) collected_models_.insert(model.key());
  is_collecting_ = !collected_models_.empty();
  if (collects || !was_collecting) return;
  // What has been collected in vain is converted now.
  has_backlog_ = !options_.is_lossy_when_full;
  wants_tidying_ = true;
  woken_.notify_all();
}

std::future<void> Archivist::approve(Approval approval) {
  const std::scoped_lock lock(mutex_);
  wants_tidying_ = true;
  woken_.notify_all();
  return approvals_.emplace_back(std::move(approval), std::promise<void>()).second.get_future();
}

void Archivist::begin_to_finish() {
  const std::scoped_lock lock(mutex_);
  counts_losses_ = true;
}

bool Archivist::finish() {
  std::unique_lock lock(mutex_);
  finishing_since_ = Clock::now();
  woken_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
  return !has_lost_;
}

void Archivist::run() {
  // On a CPU, a model's threads wait for the slowest of them at each layer.
  lower_thread_priority();
  if (options_.coding.is_lossy()) {
    space_.set_shrinker({.shrink = std::bind_front(&Archivist::shrink, this), .is_active = [this] {
                           return stores_exactly_ || has_backlog_ || options_.is_lossy_when_full;
                         }});
  }
  // An archive that cannot be read is reported by the first save.
  try {
    has_archive_ = repository_.exists();
    space_.has_room(0);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
  std::unique_lock lock(mutex_);
  has_looked_ = true;
  woken_.notify_all();
  while (true) {
    const auto is_record_due = [&] { return record_due_ && Clock::now() >= *record_due_; };
    while (waiting_.empty() && !wants_tidying_ && !finishing_since_ && !is_record_due())
      woken_.wait_until(lock, record_due_.value_or(Clock::now() + 1h));
    for (const auto& [name, count] : std::exchange(uses_, {})) {
      for (int use = 0; use < count; ++use) repository_.note_use(name);
    }
    if (!waiting_.empty()) {
      // Others only add to the queue, which leaves its first entry where it is.
      const SavedSlot& saved = waiting_.front();
      lock.unlock();
      const bool is_settled = try_to_store(saved);
      lock.lock();
      if (!is_settled) continue;
      // Removing a large file takes time, which is not spent under the lock.
      std::shared_ptr<SlotFile> file = std::move(waiting_.front().file);
      waiting_.pop_front();
      if (!record_.is_empty()) record_due_ = Clock::now();
      wants_tidying_ = true;
      woken_.notify_all();
      lock.unlock();
      file.reset();
      is_storing_ = false;
      lock.lock();
    } else if (finishing_since_) {
      break;
    } else if (is_record_due()) {
      write_record(lock);
    } else {
      wants_tidying_ = false;
      lock.unlock();
      const bool has_more = try_to_tidy();
      lock.lock();
      if (!has_more) continue;
      wants_tidying_ = true;
      woken_.wait_for(lock, kWriterInterval, [&] { return !waiting_.empty() || finishing_since_; });
    }
  }
  for (int waits = 0; record_due_ && waits < kQuietWaits; ++waits) {
    if (waits != 0) woken_.wait_for(lock, kWriterInterval);
    write_record(lock);
  }
  lock.unlock();
  repository_.commit_uses();
  counters_.attempt("no space was freed", [&] { space_.free_before_exit(); });
}

bool Archivist::is_out_of_time() {
  const std::scoped_lock lock(mutex_);
  return finishing_since_ && Clock::now() > *finishing_since_ + kWriterTimeoutAtExit;
}

// An approval stays in the queue while another command has the writer's lock.
void Archivist::take_approvals() {
  for (std::unique_lock lock(mutex_); !approvals_.empty(); approvals_.pop_front()) {
    auto& [approval, done] = approvals_.front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      converter_.approve(approval);
      has_backlog_ = !options_.is_lossy_when_full;
      if (approval.new_profile) collect_exact_rows(approval.model.identity, false);
    } catch (const Error&) {
      failure = std::current_exception();
    }
    lock.lock();
    failure ? done.set_exception(failure) : done.set_value();
  }
}

SpaceKeeper::Shrunk Archivist::shrink(uint64_t wanted_bytes,
                                      const std::function<bool()>& should_pause) {
  const uint64_t limit_bytes = budget_.archive_limit();
  const uint64_t spared_bytes = is_collecting_                ? limit_bytes / kCollectedPart
                                : options_.is_lossy_when_full ? limit_bytes / kExactPart
                                                              : 0;
  return converter_.convert(scaled(wanted_bytes, kConvertedFactor), spared_bytes, should_pause);
}

bool Archivist::try_to_tidy() try {
  const auto should_pause = [&] {
    const std::scoped_lock lock(mutex_);
    return !waiting_.empty() || finishing_since_;
  };
  take_approvals();
  if (has_backlog_ && !is_collecting_) {
    // A pass that has converted something is followed by another, which then has more room.
    has_backlog_ = false;
    try {
      const SpaceKeeper::Shrunk result = converter_.convert(UINT64_MAX, 0, should_pause);
      if (result.has_changed) space_.free_unused();
      has_backlog_ = result.has_changed || result.was_paused;
    } catch (const ArchiveBusy&) {
      has_backlog_ = true;
    }
  }
  if (deferral_.use_count() == 1 && !should_pause()) space_.free_if_worth_it();
  return space_.tidy(should_pause) || (has_backlog_ && !is_collecting_);
} catch (const ArchiveBusy&) {
  return true;
} catch (const std::exception& error) {
  counters_.warn("no space was freed: " + counters_.explain(error.what(), remedy_of(error)));
  return false;
}

bool Archivist::try_to_store(const SavedSlot& saved) {
  std::string cause;
  try {
    const bool is_stored = store_now(saved);
    failures_ = 0;
    waits_for_writer_ = 0;
    const std::scoped_lock lock(mutex_);
    if (stored_.size() == kMostRemembered) stored_.pop_front();
    if (is_stored) stored_.push_back(saved.name);
    has_failed_lately_ = false;
    return true;
  } catch (const ArchiveBusy&) {
    cause = fmt::format("another command is writing to {}", options_.path.string());
    is_storing_ = false;
    if (++waits_for_writer_ == kQuietWaits)
      counters_.warn(cause + ", so saved slots wait to be stored");
    std::this_thread::sleep_for(kWriterInterval);
    if (!is_out_of_time()) return false;
  } catch (const std::exception& error) {
    cause = counters_.explain(error.what(), remedy_of(error));
    is_storing_ = false;
    const auto* const ours = dynamic_cast<const Error*>(&error);
    if (ours != nullptr && ours->kind() == ErrorKind::kIo && ++failures_ < kMostAttempts) {
      std::this_thread::sleep_for(kRetryDelay);
      return false;
    }
  }
  failures_ = 0;
  counters_.warn(fmt::format("slot {} was not saved: {}", saved.slot, cause));
  const std::scoped_lock lock(mutex_);
  has_lost_ = has_lost_ || counts_losses_;
  has_failed_lately_ = true;
  return true;
}

// Rows of tokens that the archive has are nearly always shared.
uint64_t Archivist::unshared_bytes(const Import& import, const ServedModel& model) {
  const std::vector<Section>& sections = import.layout.sections;
  const std::optional<FoundPrefix> found = repository_.find_prefix(
      {.tokens = import.tokens,
       .model = *model.spec,
       .trust = TrustPolicy::at(Origin::kShifted),
       .restorable = [](SessionReader&, const Session&, uint32_t wanted) { return wanted; }});
  repository_.release();
  const uint64_t shared_bytes =
      found && sections.size() > 1 && !sections[1].sliding
          ? std::min(found->tokens, sections[1].rows) * sections[1].row_bytes()
          : 0;
  return import.layout.size_bytes - shared_bytes;
}

// The new session is safe by now, so trouble here costs only space.
void Archivist::thin_earlier_turns(SlotThinner& thinner, ArchiveWriter& archive,
                                   uint64_t added_bytes) {
  counters_.attempt("the states of earlier turns are kept", [&] {
    try {
      space_.append(archive, [&] {
        // What a turn supersedes is about as large as what it adds.
        if (thinner.apply(archive)) space_.note_unused(added_bytes);
      });
    } catch (const Error&) {
      if (!archive.was_full()) throw;  // Eviction takes them instead.
    }
  });
}

// A conversation that has gone on from lossy rows has no exact ones to keep.
bool Archivist::may_be_lossy_now(const SavedSlot& saved) {
  // The lossy codec is trained and calibrated on text alone.
  if (saved.has_media()) return false;
  if ((options_.is_lossy_when_full || is_collecting(saved.model.identity)) &&
      saved.import.info.origin < Origin::kContinued)
    return false;
  const bool has_bases = options_.coding.has_bases(
      repository_.exists() ? &repository_.read() : nullptr, saved.model.identity);
  repository_.release();
  return has_bases && saved.decoded_tokens <= saved.import.tokens.size();
}

bool Archivist::store_now(const SavedSlot& saved) {
  is_storing_ = true;
  if (!options_.coding.is_lossy()) return store_as(saved, options_.coding);
  stores_exactly_ = !may_be_lossy_now(saved);
  try {
    if (!stores_exactly_) return store_as(saved, options_.coding);
  } catch (const DecodedRowsNotFound&) {
    counters_.note(fmt::format(
        "slot {} must be stored exactly, as the lossy session that it came from is gone",
        saved.slot));
  }
  return store_as(saved, options_.coding.as_exact());
}

bool Archivist::store_as(const SavedSlot& saved, const CodingSpec& coding) {
  const Clock::time_point start = Clock::now();
  double& stored_share =
      stored_shares_.try_emplace(coding.codec().id, coding.shrinks_rows() ? kShrunkShare : 1)
          .first->second;
  if (std::exchange(has_archive_, false) && !repository_.exists())
    counters_.warn(options_.path.string() + " is gone with its sessions, so a new one is begun");
  // What the server's own file records of the rotation outweighs what the user said.
  const Rotation recorded = saved.import.info.identity.rotation;
  const ModelSpec spec = saved.model.spec->with_layout(
      recorded != Rotation::kUnknown ? recorded : saved.model.identity.rotation, 0);
  saved.model.spec->offer_to(runtime_);
  SlotThinner thinner(saved, options_, repository_);
  if (thinner.is_name_taken()) {
    counters_.note(fmt::format("slot {}: '{}' has its tokens already", saved.slot, saved.name));
    counters_.add(Counter::kSaves, 1);
    return false;
  }
  NewSession session{.name = saved.name,
                     .bytes = &thinner.file(),
                     .import = thinner.import(),
                     .labels = thinner.labels(),
                     .rope_factors = saved.model.rope_factors,
                     .decoded_tokens = saved.decoded_tokens};
  if (options_.coding.is_lossy() && !coding.is_lossy())
    session.labels[kMayBecomeLossyLabel] = "yes";
  if (saved.has_media())
    session.labels[kProjectorLabel] =
        saved.model.projector.empty() ? "unknown" : saved.model.projector;
  if (saved.key_tag != 0) session.labels[kKeyTagLabel] = fmt::format("{:016x}", saved.key_tag);
  const uint64_t file_bytes = thinner.file().size();
  const uint64_t new_bytes =
      budget_.is_bounded() ? unshared_bytes(thinner.import(), saved.model) : file_bytes;
  uint64_t whole_bytes = scaled(file_bytes, coding.shrinks_rows() ? stored_share : 1);
  uint64_t growth_bytes = scaled(new_bytes, stored_share);
  for (bool is_first = true;; is_first = false) {
    if (!space_.has_room(growth_bytes)) {
      is_storing_ = false;
      space_.make_room(growth_bytes, whole_bytes);
      is_storing_ = true;
    }
    const std::shared_ptr<ArchiveWriter> archive = lock_now(repository_);
    // What is not claimed here is left for slot files. A first profile may need more.
    space_.allow_growth(*archive,
                        is_first ? std::max(2 * whole_bytes, budget_.max_bytes() / 2) : UINT64_MAX);
    IngestReport report;
    try {
      thinner.plan(*archive);
      report = repository_.add(*archive, {&session, 1},
                               {.model = spec,
                                .coding = coding,
                                .replace = true,
                                .labels = options_.labels,
                                .requires_profile_fit = false});
    } catch (const std::exception&) {
      counters_.add(Counter::kArchiveBytes, archive->bytes_written());
      counters_.add(Counter::kHousekeepingBytes, archive->bytes_written());
      space_.settle(*archive);
      if (!archive->was_full()) throw;
      // The first attempt may not have had all the room that there is. After that the estimate
      // grows, so `make_room` soon has room or refuses.
      growth_bytes =
          scaled(std::max(growth_bytes, archive->bytes_written()), is_first ? 1 : kEstimateGrowth);
      whole_bytes = std::max(whole_bytes, growth_bytes);
      continue;
    }
    space_.settle(*archive);
    const uint64_t row_bytes =
        report.bytes_added - report.sessions.front().profile_bytes - report.vocabulary_bytes;
    thin_earlier_turns(thinner, *archive, row_bytes);
    stored_share = std::clamp(static_cast<double>(row_bytes) / static_cast<double>(new_bytes),
                              kShareDecay * stored_share, 1.0);
    has_archive_ = true;
    stored_tokens_ +=
        saved.import.tokens.size() -
        std::min<size_t>(saved.import.tokens.size(), report.sessions.front().shared_tokens);
    if (saved.was_continued) repository_.note_use(saved.name);
    counters_.note(
        fmt::format("slot {}: saved {} tokens as '{}', adding {} bytes{}", saved.slot,
                    saved.import.tokens.size(), saved.name, report.bytes_added,
                    saved.import.info.origin == Origin::kShifted
                        ? "; they are shifted, so after a restart only --trust any restores them"
                        : ""));
    counters_.add(Counter::kArchiveBytes, report.bytes_added);
    counters_.add(Counter::kSaveSeconds,
                  std::chrono::duration<double>(Clock::now() - start).count());
    counters_.add(Counter::kSaves, 1);
    return true;
  }
}

}  // namespace kvtrie
