#include "tools/serve/slot_lease.h"

namespace kvtrie {
namespace {

// Some routes do not tell how long the prefill took. The time to a whole reply stands for that if
// the prompt has this many times the reply's tokens.
constexpr double kPrefillDominates = 20;

}  // namespace

SlotLease::~SlotLease() {
  try {
    end(scanner_.has_ended() ? kHttpOk : 0);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Memory has run out, and there is nobody left to tell.
  }
}

void SlotLease::scan(std::string_view piece, int status) {
  if (!first_piece_after_) first_piece_after_ = Clock::now() - sent_at_;
  scanner_.scan(piece);
  if (piece.empty() || (!terms_.request->tokens.empty() && scanner_.has_ended())) end(status);
}

void SlotLease::end(int status) {
  const Stations::Visit station = std::move(terms_.station);
  if (!station) return;
  const ReplyCounts& counts = scanner_.counts();
  station->executor().post(Finished{.id = terms_.dispatch.id, .status = status, .counts = counts});
  log(*station, status);

  const ServingTotals more = totals();
  store_.counters.add(Counter::kRequests, 1);
  store_.counters.add(Counter::kPromptTokens, more.prompt_tokens);
  store_.counters.add(Counter::kReusedTokens, more.reused_tokens);
  const std::shared_ptr<const ServerTraits> server = station->backend().server();
  const ModelIdentity model = server ? server->model.identity : ModelIdentity();
  store_.archivist.record({.models = {{model.key(), {.name = model.name, .totals = more}}}});
  if (server && counts.reused_tokens && terms_.request->may_be_stored) {
    station->explainer().consider({.server = server,
                                   .request = terms_.request,
                                   .reused_tokens = static_cast<uint32_t>(more.reused_tokens),
                                   .arrived_ns = terms_.arrived_ns});
  }
}

void SlotLease::log(const Station& station, int status) const {
  const size_t tokens = terms_.request->tokens.size();
  const Dispatch& dispatch = terms_.dispatch;
  std::string line =
      fmt::format("{} {}: ", terms_.route, status != 0 ? std::to_string(status) : "broken off");
  if (!station.model().empty()) line += station.model() + ", ";
  if (dispatch.slot) line += fmt::format("slot {}, ", *dispatch.slot);
  line += tokens != 0 ? fmt::format("{} tokens", tokens) : "not cached";
  const std::optional<Restored>& restored = dispatch.restored;
  line += restored ? fmt::format(", restored {} from '{}' in {:.2f} s", restored->tokens,
                                 restored->session, restored->seconds)
                   : ", restored 0";
  if (const auto reused = scanner_.counts().reused_tokens)
    line += fmt::format(", reused {}", *reused);
  if (tokens != 0 && !terms_.request->may_be_stored) line += ", not to be stored";
  store_.counters.note(line);
}

ServingTotals SlotLease::totals() const {
  const ReplyCounts& counts = scanner_.counts();
  const uint64_t tokens = terms_.request->tokens.size();
  ServingTotals totals{.requests = 1, .prompt_tokens = tokens};
  if (tokens == 0) return totals;
  totals.reused_tokens = static_cast<uint64_t>(counts.reused_tokens.value_or(0));
  if (const std::optional<Restored>& restored = terms_.dispatch.restored) {
    totals.restores = 1;
    totals.restored_tokens = std::min<uint64_t>(
        restored->tokens, counts.reused_tokens ? totals.reused_tokens : restored->tokens);
    totals.reused_tokens = std::max(totals.reused_tokens, totals.restored_tokens);
    totals.restore_us = static_cast<uint64_t>(restored->seconds * 1e6);
  }

  const auto prefilled = static_cast<double>(tokens - std::min(tokens, totals.reused_tokens));
  std::optional<double> prefill_ms = counts.prefill_ms;
  const bool is_first_piece_prompt =
      scanner_.has_ended() ||
      kPrefillDominates * counts.generated_tokens.value_or(prefilled) < prefilled;
  if (!prefill_ms && first_piece_after_ && is_first_piece_prompt)
    prefill_ms = std::chrono::duration<double, std::milli>(*first_piece_after_).count();
  if (prefill_ms && counts.reused_tokens && prefilled >= kMinTimedTokens) {
    totals.timed_tokens = static_cast<uint64_t>(prefilled);
    totals.timed_us = static_cast<uint64_t>(*prefill_ms * 1000);
  }
  return totals;
}

}  // namespace kvtrie
