#include "tools/serve/slot_mover.h"

#include <algorithm>
#include <utility>

#include "tools/engine/stopwatch.h"
#include "tools/serve/llama/row_check.h"
#include "tools/serve/llama/slot_file.h"

namespace kvtrie {
namespace {

// A request waits for each attempt, so it gets few: this many sessions are tried for a restore, and
// the archive is shrunk this many times for a save.
constexpr int kMaxCandidates = 3;
constexpr int kMaxShrinks = 3;
// Every restored prefix has at least this many tokens, whose rows are compared with the server's.
constexpr uint32_t kCheckedTokens = kMinGainTokens;
// llama.cpp rounds the number of a cache's cells up to a multiple of this.
constexpr uint32_t kCellPadding = 256;

// Prefills and restores below these sizes are mostly overhead, so no rate is taken from them.
constexpr double kMinTimedTokens = 128;
constexpr uint64_t kMinTimedBytes = uint64_t{32} << 20;
// Estimates are rough, so a restore must lose by this much to be passed up.
constexpr double kToleranceSeconds = 0.2;

// Returns the next value of an exponential moving average.
double moving_average(double old, double fresh) { return (old + fresh) / 2; }

// Returns the fewest tokens that can be reused from a slot into which `match` was restored.
uint32_t min_reuse_of(const Match& match, const EngineDialect& engine) {
  uint32_t least = 0;
  const std::vector<const CellGroup*> groups = match.stored.groups_for(match.tokens);
  for (size_t s = 1; s < groups.size(); ++s) {
    if (engine.body[s].recurrent) continue;
    const uint32_t first = std::max(unbroken_start(*groups[s]).first,
                                    match.tokens - std::min(match.tokens, engine.window_cells));
    if (first == 0) continue;
    least = std::max(least, engine.window == 0 ? match.tokens
                                               : std::min(match.tokens, first + engine.window - 1));
  }
  return least;
}

}  // namespace

SlotMover::SlotMover(ServerTraits server, const LlamaClient& client, std::filesystem::path folder,
                     SessionStore& store, Runtime& runtime, Counters& counters,
                     std::function<void()> record_finished)
    : server_(std::move(server)),
      client_(client),
      folder_(std::move(folder)),
      store_(store),
      runtime_(runtime),
      counters_(counters),
      record_finished_(std::move(record_finished)),
      slots_(server_.props.slots) {}

void SlotMover::save_existing(const LlamaClient& client, uint32_t slot,
                              const std::filesystem::path& folder, const ServedModel& model,
                              SessionStore& store, Counters& counters) {
  SlotFile file(folder);
  std::optional<Import> import;
  // Errors other than damage come from the server's set-up. They show here first, and pass through.
  if (!survives_damage([&] { import = file.save_from(client, slot); })) return;
  if (!import || !import->llama || import->llama->tokens < kMinGainTokens ||
      import->llama->media != 0)
    return;
  model.check_fit(*import->llama);
  counters.attempt(fmt::format("slot {} was not saved", slot), [&] {
    const uint32_t tokens = import->llama->tokens;
    const std::string name = store.add(*store.open({}), file.file(), std::move(*import), model);
    counters.add(Counter::kSaves, 1);
    counters.note(
        fmt::format("slot {}: saved the {} tokens that it held as '{}'", slot, tokens, name));
  });
}

void SlotMover::record_prefill_rate(const ReplyCounts& counts) {
  if (!counts.prefill_ms || !counts.prefilled_tokens || *counts.prefilled_tokens < kMinTimedTokens)
    return;
  const double seconds = *counts.prefill_ms / 1000 / *counts.prefilled_tokens;
  prefill_token_seconds_ = moving_average(prefill_token_seconds_.value_or(seconds), seconds);
}

bool SlotMover::save(uint32_t id) {
  Slot& slot = slots_[id];
  if (slot.max_tokens < kMinGainTokens) slot.is_unsaved = slot.lacks_boundaries = false;
  if (!slot.is_unsaved) return true;
  const uint64_t most_bytes = server_.most_file_bytes(slot.max_tokens, slot.max_checkpoints);
  const auto work = [&] {
    for (int round = 0;; ++round) {
      std::shared_ptr<ArchiveWriter> archive = store_.open(writer_timeout_);
      if (store_.has_room(*archive, most_bytes) && save_once(id, *archive)) return;
      if (round == kMaxShrinks)
        fail(ErrorKind::kUnsupported, "--max-size leaves no room for it; raise it");
      store_.shrink(std::move(archive), most_bytes, round);
    }
  };
  counters_.add(Counter::kSaveSeconds, seconds_for([&] {
                  if (!counters_.attempt(fmt::format("slot {} was not saved", id), work))
                    ++slot.failed_saves;
                }));
  return !slot.is_unsaved;
}

bool SlotMover::save_once(uint32_t id, ArchiveWriter& archive) {
  Slot& slot = slots_[id];
  SlotFile file(folder_);
  std::optional<Import> import = file.save_from(client_, id);
  counters_.add(Counter::kSlotFileBytes, file.file().size());
  if (!import || !import->llama || import->llama->media != 0) {
    if (!slot.may_be_empty)
      counters_.warn(fmt::format("slot {} was emptied before it could be saved", id));
    slot.mark_empty();
    return true;
  }
  std::vector<Token> tokens = import->tokens;
  const auto size = static_cast<uint32_t>(tokens.size());
  if (common_length(tokens, slot.tokens) < std::min(tokens.size(), slot.tokens.size()))
    slot.may_be_shifted = true;
  // Cells that are out of order suggest a shift. But slots that share their cells usually have them
  // out of order, so that counts only if a shift was suspected already.
  if (slot.may_be_shifted) slot.origin = std::max(slot.origin, import->info.origin);
  import->info.origin = slot.origin;
  slot.tokens = std::move(tokens);
  slot.max_tokens = size;
  slot.may_be_empty = false;
  if (server_.saves_checkpoints()) {
    slot.max_checkpoints = import->llama->checkpoints;
    slot.checkpoints.clear();
    for (const Checkpoint& checkpoint : import->llama->readable_checkpoints)
      slot.checkpoints.push_back(checkpoint.tokens);
  }
  const uint64_t size_before = archive.size_bytes();
  try {
    const std::string name = store_.add(archive, file.file(), std::move(*import), server_.model);
    counters_.note(fmt::format("slot {}: saved {} tokens as '{}', adding {} bytes{}", id, size,
                               name, archive.size_bytes() - size_before,
                               slot.origin == Origin::kShifted
                                   ? "; they are shifted, so only --trust any restores them"
                                   : ""));
  } catch (const Error&) {
    if (archive.was_full()) return false;
    throw;
  }
  counters_.add(Counter::kSaves, 1);
  slot.is_unsaved = false;
  slot.stored_tokens = size;
  return true;
}

void SlotMover::save_boundaries(uint32_t id, const Abandoned& is_abandoned) {
  Slot& slot = slots_[id];
  if (!slot.lacks_boundaries || slot.is_unsaved) return;
  const SlotRequest request = slot.request;
  counters_.attempt(fmt::format("slot {} was not saved at the end of a message", id), [&] {
    if (slot.origin == Origin::kShifted ||
        common_length(request.tokens, slot.tokens) < request.tokens.size())
      return;
    // The latest comes first, as rewinding drops the checkpoints after it.
    for (const uint32_t boundary : turn_boundaries(request, client_)) {
      const std::span<const Token> prefix = std::span(request.tokens).first(boundary);
      if (boundary <= kMinGainTokens || store_.find(server_, prefix, boundary - kMinGainTokens))
        continue;
      const SlotRequest rewind{.kind = SlotRequest::Kind::kText,
                               .tokens = {prefix.begin(), prefix.end()}};
      if (!restore(id, prefix) && slot.must_be_erased_for(rewind, server_)) erase(id);
      save_other_idle_slots(id);
      ReplyCounts counts;
      counts.generated_tokens = 0;
      try {
        counts.reused_tokens = client_.prefill(id, prefix, true, is_abandoned);
      } catch (const Error&) {
        slot.record(rewind, 0, {}, server_);
        slot.lacks_boundaries = false;
        throw;
      }
      slot.record(rewind, kHttpOk, counts, server_);
      slot.lacks_boundaries = false;
      if (!save(id)) break;
    }
  });
  slot.lacks_boundaries = false;
}

bool SlotMover::is_worth_restoring(const Match& match, uint32_t reusable) const {
  const auto rate = restore_byte_seconds_.find(match.stored.session.info.codec);
  if (rate == restore_byte_seconds_.end() || !prefill_token_seconds_) return true;
  const double restoring =
      rate->second * static_cast<double>(server_.most_file_bytes(match.tokens, 0));
  return restoring < *prefill_token_seconds_ * (match.tokens - reusable) + kToleranceSeconds;
}

std::optional<Restored> SlotMover::restore(uint32_t id, std::span<const Token> prompt) {
  if (prompt.empty() || prompt.size() >= server_.props.context_tokens) return std::nullopt;
  const Clock::time_point start = Clock::now();
  for (int candidate = 0; candidate < kMaxCandidates; ++candidate) {
    const uint32_t reusable = slots_[id].reusable_tokens(prompt, server_);
    std::optional<Match> match;
    // No cache holds logits, so the last token is always run.
    counters_.attempt("the archive was not searched", [&] {
      match = store_.find(server_, prompt.first(prompt.size() - 1), reusable + kMinGainTokens);
    });
    if (!match || !is_worth_restoring(*match, reusable)) break;
    const std::string name = match->stored.session.info.name;
    bool is_permanent = true;
    const bool loaded = counters_.attempt(fmt::format("'{}' was not restored", name), [&] {
      try {
        load(id, *match);
      } catch (const Error& error) {
        is_permanent =
            error.kind() == ErrorKind::kCorrupt || error.kind() == ErrorKind::kModelMismatch;
        throw;
      }
    });
    if (loaded) {
      const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
      counters_.add(Counter::kRestores, 1);
      counters_.add(Counter::kRestoredTokens, match->tokens);
      counters_.add(Counter::kRestoreSeconds, seconds);
      store_.note_use(name);
      return Restored{.name = name, .tokens = match->tokens, .seconds = seconds};
    }
    if (!is_permanent) break;
    store_.reject(name);
  }
  return std::nullopt;
}

void SlotMover::write_file(Match& match, const SlotDialect& dialect, SlotFile& file) {
  const auto open = [&](uint64_t size) -> Sink& {
    if (!store_.has_room(*match.archive, size + server_.most_file_bytes(kCheckedTokens, 1)))
      fail(ErrorKind::kUnsupported, "--max-size leaves no room for its slot file; raise it");
    file.file().allocate(size);
    counters_.add(Counter::kSlotFileBytes, size);
    return file.file();
  };
  SessionReader reader(*match.archive, runtime_);
  const StoredState& stored = match.stored;
  // Only the original file has a draft model's state. Without a draft, a converted file is better,
  // as it leaves the checkpoints in the archive.
  if (stored.state.has_draft && match.tokens == stored.tokens.size() &&
      dialect.describes(stored.state))
    return reader.unpack(stored.session, open(stored.session.info.source_bytes));
  write_slot_file(reader, stored, match.tokens, dialect, open);
}

// Running tokens with no reuse also drops the last conversation's checkpoints, which some servers
// keep through a restore, and would then take for the new one's.
void SlotMover::check_rows(uint32_t id, const Match& match, SlotFile& file) {
  save_other_idle_slots(id);
  slots_[id].mark_empty();
  const std::span<const Token> first =
      std::span(match.stored.tokens).first(std::min(kCheckedTokens, match.tokens));
  client_.prefill(id, first, false);
  SlotFile fresh(folder_);
  const std::optional<Import> import = fresh.save_from(client_, id);
  if (!import || !std::ranges::equal(import->tokens, first))
    fail(ErrorKind::kUnsupported, "the server did not run its first tokens");
  check_first_rows(file.file(), match.stored.session.info.has_lossy_past(), fresh.file());
}

void SlotMover::load(uint32_t id, Match& match) {
  const SessionInfo& info = match.stored.session.info;
  SlotDialect dialect = SlotDialect::of(server_.sample);
  dialect.engine.window = server_.model.window;
  std::optional<SlotFile> file(std::in_place, folder_);
  double seconds = seconds_for([&] { write_file(match, dialect, *file); });
  check_rows(id, match, *file);
  try {
    seconds += seconds_for([&] { file->restore_into(client_, id, match.tokens); });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported ||
        (!server_.shares_cells() && dialect.engine.window == 0))
      throw;
    // The server has too few free cells, in all or in its window's ring.
    file.reset();
    for (uint32_t other = 0; other < slots_.size() && server_.shares_cells(); ++other) {
      if (other != id && !slots_[other].is_busy && save(other)) erase(other);
    }
    dialect.engine.window_cells = (dialect.engine.window / kCellPadding + 1) * kCellPadding;
    write_file(match, dialect, file.emplace(folder_));
    file->restore_into(client_, id, match.tokens);
  }
  if (const uint64_t size = file->file().size(); size >= kMinTimedBytes) {
    // A slow restore may be the last that is tried, so it counts for less than a quick one.
    const double rate = seconds / static_cast<double>(size);
    double& known = restore_byte_seconds_.try_emplace(info.codec, rate).first->second;
    known = std::min(rate, moving_average(known, rate));
  }
  Slot& slot = slots_[id];
  slot.tokens.assign(match.stored.tokens.begin(), match.stored.tokens.begin() + match.tokens);
  slot.max_tokens = slot.stored_tokens = match.tokens;
  slot.max_checkpoints = match.stored.state.has_draft ? match.stored.state.checkpoints : 0;
  slot.origin = std::max(info.origin, info.is_lossy() ? Origin::kContinued : Origin::kImported);
  slot.min_reuse = min_reuse_of(match, dialect.engine);
}

void SlotMover::erase(uint32_t id) {
  slots_[id].mark_empty();
  counters_.attempt(fmt::format("slot {} was not erased", id), [&] { client_.erase(id); });
}

void SlotMover::save_other_idle_slots(uint32_t id) {
  if (!server_.empties_idle_slots) return;
  // A save takes time, in which more replies may end.
  for (bool has_saved = true; std::exchange(has_saved, false);) {
    record_finished_();
    for (uint32_t other = 0; other < slots_.size(); ++other) {
      if (other == id) continue;
      if (slots_[other].is_busy) {
        slots_[other].may_be_empty = true;  // it may end just before
      } else {
        has_saved = has_saved || slots_[other].is_unsaved;
        save(other);
        slots_[other].mark_empty();
      }
    }
  }
}

}  // namespace kvtrie
