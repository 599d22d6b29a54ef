#include "tools/serve/scheduler/choice.h"

#include <algorithm>

#include "format/session/token_index.h"

namespace kvtrie {
namespace {

// A request waits for each attempt to restore, so it gets few.
constexpr size_t kMostAttempts = 3;

bool is_untried(const Job& job, const std::string& session) {
  return !session.empty() && std::ranges::count(job.passed_over, session) == 0 &&
         job.passed_over.size() < kMostAttempts;
}

std::vector<uint32_t> free_slots(const SchedulerState& state, const Job& job) {
  std::vector<uint32_t> ids;
  const std::optional<uint32_t> own = job.request().slot;
  for (uint32_t id = 0; id < state.slots.size(); ++id) {
    if (is_free_for(state.slots[id], job) && (!own || *own % state.slots.size() == id))
      ids.push_back(id);
  }
  return ids;
}

// The spare slot is an empty one, or else the least recently used. Where the server does not tell
// which slots are busy, one that may still be generating comes last.
uint32_t spare_slot(const SchedulerState& state, std::span<const uint32_t> ids) {
  return *std::ranges::min_element(ids, {}, [&](uint32_t id) {
    const SlotContent& content = state.slots[id].content;
    const bool may_be_busy =
        !content.is_counted && content.request && content.request->is_resumable;
    const bool is_rewinding = state.slots[id].move == Move::Kind::kSaveBoundaries;
    return std::tuple(may_be_busy, is_rewinding, content.max_tokens != 0, state.slots[id].used_at);
  });
}

// An opaque request goes to the slot whose last request began most like it.
uint32_t slot_for_opaque(const SchedulerState& state, const Job& job,
                         std::span<const uint32_t> ids) {
  const auto likeness = [&](uint32_t id) {
    const SlotRequest* const last = state.slots[id].content.request.get();
    const uint32_t common = last != nullptr && last->key_tag == job.request().key_tag
                                ? common_length(last->outline, job.request().outline)
                                : 0;
    return common != 0 && 2 * size_t{common} >= last->outline.size() ? common : 0;
  };
  const uint32_t best = *std::ranges::max_element(ids, {}, likeness);
  return likeness(best) != 0 ? best : spare_slot(state, ids);
}

uint32_t longest_prefix(const SchedulerState& state, const Job& job,
                        std::span<const uint32_t> ids) {
  const std::span<const Token> prompt = job.request().tokens;
  uint32_t longest = 0;
  for (const uint32_t id : ids)
    longest = std::max(longest,
                       as_seen_by(state.slots[id].content, job).sure_reuse(prompt, *state.server));
  for (const SlotContent& copy : state.copies) {
    if (is_untried(job, copy.session))
      longest = std::max(longest, as_seen_by(copy, job).sure_reuse(prompt, *state.server));
  }
  return longest;
}

// Until the server is known to move runs of tokens, they are not worth giving up a longer prefix
// for.
uint32_t chunk_tokens(const SchedulerState& state, const SlotContent& content, const Job& job,
                      const Choice& choice) {
  const bool is_known =
      job.request().min_chunk || state.server->min_chunk || state.has_moved_chunks;
  const uint32_t longest = std::max(choice.longest_prefix, job.offer ? job.offer->tokens : 0);
  return is_known || content.common_tokens(job.request().tokens) + kMinGainTokens > longest
             ? chunks_in(state, content, job).tokens
             : 0;
}

// Fills in the best of the archive's offer and the copies, if it beats the slots. Returns the most
// tokens that any of them gives.
uint32_t choose_source(const SchedulerState& state, const Job& job, Choice& choice) {
  const std::span<const Token> prompt = job.request().tokens;
  std::optional<Offer> best =
      job.offer && is_untried(job, job.offer->session) ? job.offer : std::nullopt;
  const SlotContent* best_copy = nullptr;
  const SlotContent* lost_copy = nullptr;
  uint32_t lost_tokens = 0;
  for (const SlotContent& copy : state.copies) {
    if (copy.key_tag != job.request().key_tag) continue;
    const uint32_t moved = chunk_tokens(state, copy, job, choice);
    const uint32_t tokens = copy.sure_reuse(prompt, *state.server) + moved;
    if (!is_untried(job, copy.session)) {
      if (tokens > lost_tokens) std::tie(lost_copy, lost_tokens) = std::pair(&copy, tokens);
    } else if (!best || tokens >= best->tokens) {
      best = {.session = copy.session,
              .tokens = tokens,
              .file_bytes = copy.file_bytes,
              .codec = state.own_codec};
      best_copy = &copy;
      choice.keeps_all_tokens = moved != 0;
    }
  }
  const uint32_t most = std::max(choice.live_tokens, best ? best->tokens : 0);
  // Older servers may load rows of other adapters from their cache, which must not be stored.
  const bool may_go_loose =
      !job.request().slot && !state.has_restored_window && !state.server->has_adapters;
  if (may_go_loose && lost_tokens >= most + kMinGainTokens) {
    choice.lost_copy = lost_copy;
  } else if (most >= choice.live_tokens + kMinGainTokens) {
    choice.restore = std::move(best);
    choice.copy = best_copy;
  }
  return std::max(most, lost_tokens);
}

}  // namespace

const SlotContent& as_seen_by(const SlotContent& content, const Job& job) {
  static const SlotContent kEmpty;
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is always a slot's content.
  return content.key_tag == job.request().key_tag ? content : kEmpty;
}

bool is_free_for(const SlotState& slot, const Job& job) {
  return !slot.is_taken && slot.owner.value_or(job.arrival.id) == job.arrival.id;
}

ChunkReuse chunks_in(const SchedulerState& state, const SlotContent& content, const Job& job) {
  const uint32_t min_chunk =
      job.request().min_chunk.value_or(state.server->min_chunk.value_or(state.min_chunk));
  if (!state.server->rewinds || min_chunk == 0) return {};
  return chunk_reuse(content.tokens, job.request().tokens, min_chunk);
}

std::optional<Choice> choose(const SchedulerState& state, const Job& job) {
  const std::vector<uint32_t> ids = free_slots(state, job);
  if (ids.empty()) return std::nullopt;
  const SlotRequest& request = job.request();
  if (request.kind != SlotRequest::Kind::kText)
    return Choice{.slot = slot_for_opaque(state, job, ids)};
  const std::span<const Token> prompt = request.tokens;
  Choice choice{.longest_prefix = longest_prefix(state, job, ids)};
  const auto likely = [&](uint32_t id) {
    const SlotContent& content = as_seen_by(state.slots[id].content, job);
    return content.likely_reuse(prompt, *state.server) + chunk_tokens(state, content, job, choice);
  };
  const auto is_continued = [&](uint32_t id) {
    return as_seen_by(state.slots[id].content, job).is_continued_by(prompt);
  };
  const uint32_t best = choice.slot = *std::ranges::max_element(
      ids, {}, [&](uint32_t id) { return std::pair(likely(id), is_continued(id)); });
  const SlotContent& content = as_seen_by(state.slots[best].content, job);
  choice.live_tokens =
      content.sure_reuse(prompt, *state.server) + chunk_tokens(state, content, job, choice);
  const bool may_reuse = request.reuses_cache && prompt.size() < state.server->context_tokens;
  const uint32_t most = std::max(may_reuse ? choose_source(state, job, choice) : 0, likely(best));
  // Another conversation gives up its slot only if the request gains by that.
  const uint32_t spare = spare_slot(state, ids);
  if (!is_continued(best) && (choice.restore || likely(spare) + kMinGainTokens > most))
    choice.slot = spare;
  return choice;
}

}  // namespace kvtrie
