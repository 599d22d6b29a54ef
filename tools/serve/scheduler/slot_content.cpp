#include "tools/serve/scheduler/slot_content.h"

#include <algorithm>

#include "format/session/token_index.h"

namespace kvtrie {
namespace {

// The server makes a checkpoint this many tokens before a prompt's end, as a template may drop
// them.
constexpr uint32_t kTailTokens = 4;
// These bound the number of checkpoints. The server makes two near a prompt's end, and others where
// messages begin: at the first and the last, and between them at a distance that is taken to be 256
// tokens or more. By default it keeps 32 (--ctx-checkpoints).
constexpr uint32_t kCheckpointsAtEnd = 2;
constexpr uint32_t kMinCheckpointStep = 256;
constexpr uint32_t kMaxCheckpoints = 32;
// The ring of a sliding window holds a batch more than the window, rounded up to 256 cells. The
// batch has 512 tokens by default.
constexpr uint32_t kLeastRingSlack = 256;
constexpr uint32_t kUsualRingSlack = 768;
// No streamed token's event is shorter, so a reply's size bounds its number of tokens. The server
// may have generated some more before it noticed that the client had left.
constexpr double kMinEventBytes = 32;
constexpr double kTokensAfterLeaving = 256;
constexpr int kFirstErrorStatus = 400;
constexpr int kFirstServerErrorStatus = 500;

uint32_t last_checkpoint(const SlotContent& content, uint32_t common) {
  uint32_t best = 0;
  for (const uint32_t checkpoint : content.checkpoints) {
    if (checkpoint <= common) best = std::max(best, checkpoint);
  }
  return best;
}

}  // namespace

bool is_refusal(int status) {
  return status >= kFirstErrorStatus && status < kFirstServerErrorStatus;
}

uint32_t SlotContent::common_tokens(std::span<const Token> prompt) const {
  return prompt.empty() ? 0 : common_length(prompt.first(prompt.size() - 1), tokens);
}

bool SlotContent::is_continued_by(std::span<const Token> prompt) const {
  const size_t last = request ? std::min(request->tokens.size(), tokens.size()) : 0;
  return last != 0 && common_length(prompt, tokens) + kTailTokens >= last;
}

uint32_t SlotContent::sure_reuse(std::span<const Token> prompt,
                                 const ServerBehaviour& server) const {
  const uint32_t common = common_tokens(prompt);
  if (common < std::max(min_reuse, server.min_unaided_reuse))
    return server.saves_checkpoints ? last_checkpoint(*this, common) : 0;
  const bool has_cells =
      !server.is_recurrent && (is_copy || common + kLeastRingSlack >= max_tokens);
  return server.rewinds || common == tokens.size() || has_cells ? common
                                                                : last_checkpoint(*this, common);
}

uint32_t SlotContent::likely_reuse(std::span<const Token> prompt,
                                   const ServerBehaviour& server) const {
  const uint32_t common = common_tokens(prompt);
  const bool knows_checkpoints = server.saves_checkpoints && !is_unsaved;
  const bool may_have_cells = !server.is_recurrent && common >= server.min_unaided_reuse &&
                              common + kUsualRingSlack >= tokens.size();
  return common >= min_reuse && (!knows_checkpoints || may_have_cells) ? common
                                                                       : sure_reuse(prompt, server);
}

bool SlotContent::must_be_erased_for(std::span<const Token> prompt,
                                     const ServerBehaviour& server) const {
  if (prompt.empty()) return min_reuse != 0;
  const bool is_repeated = prompt.size() == max_tokens && std::ranges::equal(prompt, tokens);
  return (common_tokens(prompt) < min_reuse && sure_reuse(prompt, server) == 0) ||
         (is_repeated && server.is_recurrent && !server.saves_checkpoints);
}

void SlotContent::record(std::shared_ptr<const SlotRequest> done, int status,
                         const ReplyCounts& counts, const ServerBehaviour& server) {
  if (is_refusal(status)) return;
  const auto size = static_cast<uint32_t>(done->tokens.size());
  if (size == 0) {
    *this = {.max_tokens = server.context_tokens / server.slots, .request = std::move(done)};
    return;
  }
  const bool was_opaque = request && request->kind != SlotRequest::Kind::kText;
  const bool was_maybe_empty = may_be_empty;
  const bool continues = is_continued_by(done->tokens);
  const uint32_t common = common_length(done->tokens, tokens);
  const auto reused =
      static_cast<uint32_t>(counts.reused_tokens.value_or(sure_reuse(done->tokens, server)));
  if (counts.reused_tokens == 0) *this = {};
  decoded_tokens = std::min(decoded_tokens, counts.reused_tokens ? reused : common);
  // More than the common tokens come from --cache-reuse, or from the server's own cache in memory.
  if (reused > common && (was_opaque || reused > max_tokens || common < tokens.size())) {
    has_other_rows = true;
    may_be_shifted = may_be_shifted || done->min_chunk.value_or(server.min_chunk.value_or(1)) != 0;
  }
  const bool is_whole = status != 0 && status < kFirstErrorStatus;
  is_counted = is_whole && counts.generated_tokens;
  // The last token that was sampled is not in the cache. Without a count, a bound must do.
  double generated = server.context_tokens;
  if (is_counted) generated = std::max(*counts.generated_tokens, 1.0) - 1;
  if (counts.bytes != 0 && status == 0 && !done->is_resumable)
    generated = static_cast<double>(counts.bytes) / kMinEventBytes + kTokensAfterLeaving;
  // The number of a medium's tokens may have been only a guess.
  const double prompt = std::max<double>(size, reused + counts.prefilled_tokens.value_or(0));
  max_tokens = static_cast<uint32_t>(std::min<double>(prompt + generated, server.context_tokens));
  std::erase_if(checkpoints, [&](uint32_t checkpoint) { return checkpoint > reused; });
  if (server.makes_checkpoints && size > kTailTokens)
    checkpoints.push_back(std::max(size - kTailTokens, reused));
  const uint32_t at_messages =
      std::min(done->messages, 2 + (size - std::min(reused, size)) / kMinCheckpointStep);
  max_checkpoints = std::min(max_checkpoints + kCheckpointsAtEnd + at_messages, kMaxCheckpoints);
  tokens = done->tokens;
  key_tag = done->key_tag;
  is_private = !done->may_be_stored;
  is_unsaved = !is_private;
  request = std::move(done);
  is_copy = false;
  was_continued = continues;
  may_be_empty =
      was_maybe_empty || (!is_whole && counts.bytes == 0) || status >= kFirstServerErrorStatus;
  lacks_boundaries = !server.rewinds && !is_private;
}

ChunkReuse chunk_reuse(std::span<const Token> held, std::span<const Token> prompt,
                       uint32_t min_chunk) {
  ChunkReuse reuse;
  size_t in_prompt = common_length(held, prompt);
  for (size_t in_held = in_prompt; in_held < held.size() && in_prompt < prompt.size();) {
    const uint32_t run = held[in_held] == prompt[in_prompt]
                             ? common_length(held.subspan(in_held), prompt.subspan(in_prompt))
                             : 0;
    if (run < min_chunk) {
      ++in_held;
      continue;
    }
    reuse = {.tokens = reuse.tokens + run, .longest = std::max(reuse.longest, run)};
    in_held += run;
    in_prompt += run;
  }
  return reuse;
}

}  // namespace kvtrie
