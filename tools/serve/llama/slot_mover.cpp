#include "tools/serve/llama/slot_mover.h"

#include <algorithm>

#include "format/session/token_index.h"
#include "tools/engine/server/disguise.h"
#include "tools/engine/server/slot_transfer.h"
#include "tools/engine/stopwatch.h"
#include "tools/formats/llama/checkpoints.h"
#include "tools/serve/llama/row_check.h"
#include "tools/serve/llama/slot_request.h"

namespace kvtrie {
namespace {

// Every restored prefix has at least this many tokens, whose rows are compared with the server's.
constexpr uint32_t kCheckedTokens = kMinGainTokens;
// The server makes up to this many checkpoints while it runs those.
constexpr uint32_t kCheckpointsOfCheck = 2;
// llama.cpp rounds the number of a cache's cells up to a multiple of this.
constexpr uint32_t kCellPadding = 256;
// A smaller restore is mostly overhead, so no rate is taken from it.
constexpr uint64_t kMinTimedBytes = uint64_t{32} << 20;

// Returns the fewest tokens that can be reused from a slot that has these cells of `tokens` tokens.
uint32_t min_reuse_of(std::span<const CellGroup* const> groups, uint32_t tokens,
                      const ServerTraits& server, uint32_t window_cells = UINT32_MAX) {
  uint32_t least = 0;
  for (size_t s = 1; s < std::min(groups.size(), server.sample.body.size()); ++s) {
    if (server.sample.body[s].recurrent) continue;
    const uint32_t first =
        std::max(unbroken_start(*groups[s]).first, tokens - std::min(tokens, window_cells));
    if (first == 0) continue;
    least = std::max(least, server.model.window == 0
                                ? tokens
                                : std::min(tokens, first + server.needed_window() - 1));
  }
  return least;
}

}  // namespace

SlotMover::SlotMover(const ServerTraits& server, const LlamaClient& client, const SlotStore& store,
                     const Move& move, Questions questions)
    : server_(server),
      behaviour_(server.behaviour),
      client_(client),
      store_(store),
      move_(move),
      questions_(std::move(questions)),
      should_end_([abandoned = questions_.is_abandoned, interrupted = questions_.is_interrupted] {
        return abandoned() || interrupted();
      }),
      key_tag_(move.request ? move.request->key_tag : move.content.key_tag),
      moved_{.slot = move.slot, .content = move.content} {}

Moved SlotMover::run() {
  moved_.seconds = seconds_for([&] {
    switch (move_.kind) {
      case Move::Kind::kSave:
        store_.counters.attempt(fmt::format("slot {} was not saved", move_.slot),
                                [&] { moved_.outcome = save(); });
        return;
      case Move::Kind::kRestore:
        moved_.outcome = try_to_restore(move_.session, move_.request->tokens);
        return;
      case Move::Kind::kLend:  // The backend does the lending itself.
      case Move::Kind::kErase:
        moved_.outcome = erase();
        return;
      case Move::Kind::kSaveBoundaries:
        store_.counters.attempt(
            fmt::format("slot {} was not saved at the end of a message", move_.slot),
            [&] { moved_.outcome = save_boundaries(); });
        content_.lacks_boundaries = false;
        return;
    }
  });
  return std::move(moved_);
}

std::shared_ptr<SlotFile> SlotMover::create_file(uint64_t bytes, bool is_sure) {
  const auto is_urgent = [&] { return move_.is_urgent || questions_.is_interrupted(); };
  return store_.archivist.create_file(store_.folder, bytes, is_sure, is_urgent,
                                      questions_.is_abandoned);
}

void SlotMover::save_existing(const LlamaClient& client, uint32_t slot, const ServedModel& model,
                              const SlotStore& store) {
  const std::shared_ptr<SlotFile> file = store.folder.create(0);
  std::optional<Import> import;
  // Errors other than damage come from the server's set-up. They show here first, and pass through.
  if (!survives_damage([&] { import = save_slot(client, slot, *file); })) return;
  if (!import || !import->llama || import->llama->tokens < kMinGainTokens ||
      is_disguised(import->tokens))
    return;
  model.check_fit(*import->llama);
  std::string name = session_name(*import, model, 0);
  store.archivist.store({.slot = slot,
                         .name = std::move(name),
                         .file = file,
                         .import = std::move(*import),
                         .model = model});
}

Moved::Outcome SlotMover::save() {
  const Clock::time_point start = Clock::now();
  const uint32_t id = move_.slot;
  if (!content_.is_counted && behaviour_.shows_tokens) {
    const SlotReport report = client_.slot_reports().at(id);
    content_.is_counted = report.tokens && !report.is_busy;
    if (content_.is_counted) content_.max_tokens = *report.tokens;
  }
  const std::shared_ptr<SlotFile> file = create_file(
      server_.most_file_bytes(content_.max_tokens, content_.max_checkpoints), content_.is_counted);
  std::optional<Import> import = save_slot(client_, id, *file);
  const uint64_t file_bytes = file->file().size();
  store_.counters.add(Counter::kSlotFileBytes, file_bytes);
  if (!questions_.is_same_server()) return Outcome::kOtherServer;
  if (!import || !import->llama || is_disguised(import->tokens)) {
    if (!content_.may_be_empty)
      store_.counters.warn(fmt::format("slot {} was emptied before it could be saved", id));
    return Outcome::kEmpty;
  }
  store_.folder.expect_more_like(file_bytes);
  const LlamaState& state = *import->llama;
  // Where the prompt's keys do not fit, only the text before the media can be restored. A server
  // never shifts a slot that has any.
  std::optional<std::vector<Token>> keyed =
      state.media != 0 ? with_media_keys(import->tokens, content_.tokens) : std::nullopt;
  const bool is_expected = keyed || common_length(import->tokens, content_.tokens) ==
                                        std::min(import->tokens.size(), content_.tokens.size());
  if (!is_expected && questions_.must_check_save()) return Outcome::kEmpty;
  if (keyed) import->list_as(std::move(*keyed));
  if (!is_expected && state.media == 0) content_.may_be_shifted = true;
  // Cells that are out of order suggest a shift. But slots that share their cells usually have them
  // out of order, so that counts only if a shift was suspected already.
  if (content_.may_be_shifted) content_.origin = std::max(content_.origin, import->info.origin);
  import->info.origin = content_.origin;
  content_.tokens = import->tokens;
  content_.max_tokens = state.tokens;
  content_.is_counted = true;
  content_.is_unsaved = content_.may_be_empty = false;
  content_.session = session_name(*import, server_.model, content_.key_tag);
  content_.file_bytes = file_bytes;
  if (behaviour_.saves_checkpoints) {
    content_.max_checkpoints = state.checkpoints;
    content_.checkpoints = checkpoint_lengths(state);
    if (!content_.checkpoints.empty()) content_.lacks_boundaries = false;
  }

  SlotContent& copy = moved_.copies.emplace_back(content_);
  std::vector<const CellGroup*> groups;
  for (const LlamaSection& section : state.body) {
    if (!section.groups.empty() && section.groups.front().cells != 0)
      groups.push_back(&section.groups.front());
  }
  copy.min_reuse = min_reuse_of(groups, state.tokens, server_);
  copy.is_copy = true;
  copy.lacks_boundaries = false;
  copy.request.reset();
  if (!behaviour_.saves_checkpoints) copy.checkpoints.clear();
  if (!store_.finder.trusts_own_sessions()) copy.session.clear();

  uint32_t edit_tokens = 0;
  if (!behaviour_.rewinds && content_.request) {
    store_.counters.attempt("the start of the user's last message is not known", [&] {
      edit_tokens = tokens_before_tool_calls(*content_.request, client_);
    });
  }
  store_.finder.accept(content_.session);
  store_.archivist.store(
      {.slot = id,
       .name = content_.session,
       .file = file,
       .import = std::move(*import),
       .model = server_.model,
       .was_continued = content_.was_continued,
       .decoded_tokens = content_.decoded_tokens,
       .prompt_tokens =
           content_.request ? static_cast<uint32_t>(content_.request->tokens.size()) : 0,
       .edit_tokens = edit_tokens,
       .key_tag = content_.key_tag});
  store_.counters.add(Counter::kSaveSeconds,
                      std::chrono::duration<double>(Clock::now() - start).count());
  return Outcome::kDone;
}

Moved::Outcome SlotMover::save_boundaries() {
  const std::shared_ptr<const SlotRequest> request = content_.request;
  if (!request || content_.origin == Origin::kShifted ||
      tokens_before_media(request->tokens) < request->tokens.size() ||
      common_length(request->tokens, content_.tokens) < request->tokens.size())
    return Outcome::kDone;
  // A window that has not moved on serves any prefix, though it may not be in the archive yet.
  if (!behaviour_.is_recurrent && content_.max_tokens <= server_.model.window)
    return Outcome::kDone;
  // The latest comes first, as rewinding drops the checkpoints after it.
  for (const uint32_t boundary : turn_boundaries(*request, client_)) {
    if (boundary <= kMinGainTokens || should_end_()) continue;
    const std::span<const Token> prefix = std::span(request->tokens).first(boundary);
    const std::optional<Offer> offer =
        store_.finder.find(server_, prefix, kMinGainTokens, key_tag_);
    if (offer && offer->tokens + kMinGainTokens >= boundary) continue;
    if (offer && offer->tokens >= content_.likely_reuse(prefix, behaviour_) + kMinGainTokens)
      try_to_restore(offer->session, prefix);
    if (content_.must_be_erased_for(prefix, behaviour_)) erase();
    const auto rewind =
        std::make_shared<const SlotRequest>(SlotRequest{.kind = SlotRequest::Kind::kText,
                                                        .tokens = {prefix.begin(), prefix.end()},
                                                        .key_tag = key_tag_});
    const bool was_continued = content_.was_continued;
    try {
      const uint32_t reused = client_.until(should_end_).prefill(move_.slot, prefix, true);
      content_.record(rewind, kHttpOk, {.reused_tokens = reused, .generated_tokens = 0},
                      behaviour_);
    } catch (const Error&) {
      content_.record(rewind, 0, {}, behaviour_);
      throw;
    }
    content_.was_continued = was_continued;
    if (const Outcome outcome = save(); outcome != Outcome::kDone) return outcome;
  }
  return Outcome::kDone;
}

Moved::Outcome SlotMover::erase() {
  content_ = {};
  const bool is_erased = store_.counters.attempt(fmt::format("slot {} was not erased", move_.slot),
                                                 [&] { client_.erase(move_.slot); });
  return is_erased ? Outcome::kDone : Outcome::kFailed;
}

Moved::Outcome SlotMover::try_to_restore(const std::string& name, std::span<const Token> prompt) {
  const Clock::time_point start = Clock::now();
  Outcome outcome = Outcome::kFailed;
  store_.counters.attempt(fmt::format("'{}' was not restored", name), [&] {
    const std::string best = best_in_place_of(name, prompt);
    try {
      outcome = restore(best, prompt);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kCorrupt || error.kind() == ErrorKind::kModelMismatch)
        store_.finder.reject(best);
      throw;
    }
  });
  if (outcome != Outcome::kDone) return outcome;
  store_.counters.add(Counter::kRestores, 1);
  store_.counters.add(Counter::kRestoredTokens, content_.common_tokens(prompt));
  store_.counters.add(Counter::kRestoreSeconds,
                      std::chrono::duration<double>(Clock::now() - start).count());
  return outcome;
}

// The scheduler's copy may promise a point that has been thinned out since.
std::string SlotMover::best_in_place_of(const std::string& name, std::span<const Token> prompt) {
  if (behaviour_.rewinds || !move_.copy || move_.session != name ||
      move_.copy->origin == Origin::kShifted || store_.archivist.waiting_file(name))
    return name;
  const std::optional<Offer> offer =
      store_.finder.find(server_, prompt.first(prompt.size() - 1), kMinGainTokens, key_tag_);
  return offer && offer->tokens < move_.copy->sure_reuse(prompt, behaviour_) ? offer->session
                                                                             : name;
}

Moved::Outcome SlotMover::restore(const std::string& name, std::span<const Token> prompt) {
  const bool is_own = move_.copy && move_.session == name;
  store_.archivist.note_use(name);
  SlotContent restored = is_own ? *move_.copy : SlotContent();
  std::shared_ptr<SlotFile> file = is_own ? store_.archivist.waiting_file(name) : nullptr;
  const bool are_rows_own = file || (is_own && store_.archivist.has_stored(name));
  std::optional<Codec> codec;
  double seconds = 0;
  const auto decode = [&](SessionReader& reader, const StoredState& stored) {
    file.reset();
    // No cache holds logits, so the last token is always run.
    const uint32_t common = common_length(prompt.first(prompt.size() - 1), stored.tokens);
    const uint32_t wanted = move_.keeps_all_tokens ? stored.cached_tokens : common;
    const uint32_t tokens = SessionFinder::restorable(stored, wanted, server_);
    if (tokens < kMinGainTokens) return;
    seconds = seconds_for([&] { restored = write_file(reader, stored, tokens, file); });
    codec = stored.session.info.codec;
  };
  // The session may have been evicted since it was offered.
  if (!file && (!store_.finder.read(server_, name, should_end_, decode) || !file))
    return Outcome::kFailed;
  // This server's own rows need no check. But running tokens also drops the checkpoints that older
  // servers keep through a restore, resets the adapters that the server has on record for the slot,
  // and lets it put a slot that may be lost into its own cache.
  const bool may_be_lost = content_.is_unsaved || content_.is_private ||
                           (content_.request && content_.tokens.empty()) ||
                           (content_.file_bytes != 0 &&
                            store_.archivist.may_lose(content_.session, content_.file_bytes));
  if (!are_rows_own || !behaviour_.saves_checkpoints || behaviour_.has_adapters || may_be_lost)
    check_rows(restored, *file);
  // If no answer comes, the slot may hold a partial window all the same, and must then be erased.
  content_ = {.min_reuse = restored.min_reuse != 0 ? UINT32_MAX : 0};
  try {
    seconds += seconds_for([&] { restore_slot(client_, move_.slot, *file, restored.max_tokens); });
  } catch (const Error& error) {
    // The server may have too few free cells, in all or in its window's ring.
    const bool may_lack_cells = behaviour_.shared_cells != 0 || server_.model.window != 0;
    if (error.kind() != ErrorKind::kUnsupported || move_.lacks_cells || !may_lack_cells) throw;
    content_ = {};
    return Outcome::kTooFewCells;
  }
  if (const uint64_t size = file->file().size(); codec && size >= kMinTimedBytes) {
    moved_.codec = codec;
    moved_.byte_seconds = seconds / static_cast<double>(size);
  }
  content_ = std::move(restored);
  content_.key_tag = key_tag_;
  // The prompt goes on from here, so the scheduler takes it for the slot's next turn.
  content_.request = std::make_shared<const SlotRequest>(
      SlotRequest{.kind = SlotRequest::Kind::kText,
                  .tokens = {prompt.begin(), prompt.begin() + content_.common_tokens(prompt)},
                  .key_tag = key_tag_});
  return Outcome::kDone;
}

SlotContent SlotMover::write_file(SessionReader& reader, const StoredState& stored, uint32_t tokens,
                                  std::shared_ptr<SlotFile>& file) {
  SlotDialect dialect = SlotDialect::of(server_.sample);
  dialect.engine.window = server_.model.window;
  if (move_.lacks_cells)
    dialect.engine.window_cells = (dialect.engine.window / kCellPadding + 1) * kCellPadding;
  const auto open = [&](uint64_t size) -> Sink& {
    file = create_file(size);
    file->file().allocate(size);
    store_.counters.add(Counter::kSlotFileBytes, size);
    return file->file();
  };
  const SessionInfo& info = stored.session.info;
  SlotContent restored{
      .tokens = {stored.tokens.begin(), stored.tokens.begin() + tokens},
      .max_tokens = tokens,
      .session = info.name,
      .is_copy = true,
      .origin = std::max(info.origin, info.is_lossy() ? Origin::kContinued : Origin::kImported),
      .decoded_tokens = info.has_lossy_past() ? tokens : 0,
      .min_reuse =
          min_reuse_of(stored.groups_for(tokens), tokens, server_, dialect.engine.window_cells)};
  // Only the original file has all of a drafter's own state. Otherwise a converted file is better,
  // as it leaves the checkpoints in the archive.
  if (stored.state.has_draft && tokens == stored.tokens.size() && dialect.describes(stored.state) &&
      !move_.lacks_cells) {
    reader.unpack(stored.session, open(info.source_bytes));
    restored.checkpoints = checkpoint_lengths(stored.state);
    restored.max_checkpoints = stored.state.checkpoints;
  } else {
    dialect.ends_with_checkpoint = tokens < behaviour_.min_unaided_reuse;
    write_slot_file(reader, stored, tokens, dialect, open);
    if (dialect.ends_with_checkpoint) restored.checkpoints = {tokens};
    restored.max_checkpoints = static_cast<uint32_t>(restored.checkpoints.size());
  }
  return restored;
}

void SlotMover::check_rows(const SlotContent& restored, SlotFile& file) {
  const std::shared_ptr<SlotFile> fresh =
      create_file(server_.most_file_bytes(kCheckedTokens, kCheckpointsOfCheck));
  const std::span<const Token> first = std::span(restored.tokens)
                                           .first(std::min({kCheckedTokens, restored.max_tokens,
                                                            tokens_before_media(restored.tokens)}));
  content_ = {};
  if (first.empty()) return;
  client_.prefill(move_.slot, first, false);
  const std::optional<Import> import = save_slot(client_, move_.slot, *fresh);
  // An older server keeps its draft model's cells through a restore, and then aborts.
  client_.erase(move_.slot);
  if (!import || !std::ranges::equal(import->tokens, first))
    fail(ErrorKind::kUnsupported, "the server did not run its first tokens");
  check_first_rows(file.file(), restored.origin >= Origin::kContinued, fresh->file());
}

}  // namespace kvtrie
