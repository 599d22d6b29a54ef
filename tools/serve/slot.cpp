#include "tools/serve/slot.h"

#include <algorithm>

#include "format/session/token_index.h"

namespace kvtrie {
namespace {

// The server makes a checkpoint this many tokens before a prompt's end, as a template may drop
// them.
constexpr uint32_t kTailTokens = 4;
// These bound the number of checkpoints. The server makes up to three near a prompt's end, and is
// taken to make others at least 256 tokens apart. By default it keeps 32 (--ctx-checkpoints).
constexpr uint32_t kCheckpointsInPrompt = 3;
constexpr uint32_t kMinCheckpointStep = 256;
constexpr uint32_t kMaxCheckpoints = 32;
// The ring of a sliding window holds a batch more than the window, which is taken to be this or
// more.
constexpr uint32_t kRingSlackTokens = 256;
// No streamed token's event is shorter, so a reply's size bounds its number of tokens.
constexpr double kMinEventBytes = 32;
constexpr int kFirstErrorStatus = 400;
constexpr int kFirstServerErrorStatus = 500;

}  // namespace

bool Slot::is_continued_by(std::span<const Token> prompt) const {
  const size_t last = std::min(request.tokens.size(), tokens.size());
  return last != 0 && common_length(prompt, tokens) + kTailTokens >= last;
}

uint32_t Slot::reusable_tokens(std::span<const Token> prompt, const ServerTraits& server) const {
  if (prompt.empty()) return 0;
  const uint32_t common = common_length(prompt.first(prompt.size() - 1), tokens);
  if (common < min_reuse) return 0;
  if (server.rewinds() || common == tokens.size() ||
      (!server.is_recurrent() && common + kRingSlackTokens >= max_tokens))
    return common;
  uint32_t best = 0;
  for (const uint32_t checkpoint : checkpoints) {
    if (checkpoint <= common) best = std::max(best, checkpoint);
  }
  return best;
}

bool Slot::must_be_erased_for(const SlotRequest& next, const ServerTraits& server) const {
  const std::span<const Token> prompt = next.tokens;
  if (prompt.empty()) return min_reuse != 0;
  const bool is_repeated = prompt.size() == max_tokens && std::ranges::equal(prompt, tokens);
  return common_length(prompt.first(prompt.size() - 1), tokens) < min_reuse ||
         (is_repeated && server.is_recurrent() && !server.saves_checkpoints());
}

void Slot::mark_empty() { *this = {.used = used, .is_busy = is_busy}; }

void Slot::record(SlotRequest done, int status, const ReplyCounts& counts,
                  const ServerTraits& server) {
  used = Clock::now();
  if (status >= kFirstErrorStatus && status < kFirstServerErrorStatus) return;
  const bool was_opaque = request.kind == SlotRequest::Kind::kOpaque;
  const bool was_maybe_empty = may_be_empty;
  const auto size = static_cast<uint32_t>(done.tokens.size());
  if (size == 0) {
    mark_empty();
    max_tokens = server.props.context_tokens / server.props.slots;
    request = std::move(done);
    return;
  }
  const uint32_t common = common_length(done.tokens, tokens);
  const auto reused =
      static_cast<uint32_t>(counts.reused_tokens.value_or(reusable_tokens(done.tokens, server)));
  if (counts.reused_tokens == 0) mark_empty();
  // More than the common tokens come from --cache-reuse, or from the server's own cache in memory.
  if (reused > common && (was_opaque || reused > max_tokens || common < tokens.size()))
    may_be_shifted = true;
  const bool is_whole = status != 0 && status < kFirstErrorStatus;
  // The last token that was sampled is not in the cache. Without a count, a bound must do.
  const double generated =
      is_whole && counts.generated_tokens ? std::max(*counts.generated_tokens, 1.0) - 1
      : counts.bytes != 0 && status == 0
          ? static_cast<double>(counts.bytes) / kMinEventBytes + kRingSlackTokens
          : server.props.context_tokens;
  max_tokens =
      static_cast<uint32_t>(std::min<double>(size + generated, server.props.context_tokens));
  stored_tokens = std::min({stored_tokens, common, reused});
  std::erase_if(checkpoints, [&](uint32_t checkpoint) { return checkpoint > reused; });
  if (server.makes_checkpoints && size > kTailTokens)
    checkpoints.push_back(std::max(size - kTailTokens, reused));
  max_checkpoints = std::min(
      max_checkpoints + kCheckpointsInPrompt + (size - std::min(reused, size)) / kMinCheckpointStep,
      kMaxCheckpoints);
  tokens = done.tokens;
  request = std::move(done);
  is_unsaved = true;
  may_be_empty =
      was_maybe_empty || (!is_whole && counts.bytes == 0) || status >= kFirstServerErrorStatus;
  lacks_boundaries = !server.rewinds();
  failed_saves = 0;
}

}  // namespace kvtrie
