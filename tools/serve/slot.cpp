#include "tools/serve/slot.h"

#include <algorithm>

#include "format/session/token_index.h"

namespace kvtrie {
namespace {

// The server makes a checkpoint so many tokens before a prompt's end, as templates may drop them.
constexpr uint32_t kTailTokens = 4;
// It makes three near a prompt's end, others no closer than this, and by default keeps 32.
constexpr uint32_t kCheckpointsInPrompt = 3;
constexpr uint32_t kLeastCheckpointStep = 256;
constexpr uint32_t kMostCheckpoints = 32;
// A window's ring holds at least a small batch more than the window.
constexpr uint32_t kRingSlackTokens = 256;
constexpr double kLeastEventBytes = 32;  // of a streamed token
constexpr int kFirstErrorStatus = 400;
constexpr int kFirstServerErrorStatus = 500;

}  // namespace

bool Slot::is_continued_by(std::span<const Token> prompt) const {
  const size_t last = std::min(request.tokens.size(), tokens.size());
  return last != 0 && common_length(prompt, tokens) + kTailTokens >= last;
}

uint32_t Slot::supply(std::span<const Token> prompt, const ServerTraits& server) const {
  if (prompt.empty()) return 0;
  const uint32_t common = common_length(prompt.first(prompt.size() - 1), tokens);
  if (common < least_reuse) return 0;
  if (server.rewinds() || common == tokens.size() ||
      (!server.is_recurrent() && common + kRingSlackTokens >= most_tokens))
    return common;
  uint32_t best = 0;
  for (const uint32_t checkpoint : checkpoints) {
    if (checkpoint <= common) best = std::max(best, checkpoint);
  }
  return best;
}

bool Slot::misleads(const SlotRequest& next, const ServerTraits& server) const {
  const std::span<const Token> prompt = next.tokens;
  if (prompt.empty()) return least_reuse != 0;
  const bool is_repeated = prompt.size() == most_tokens && std::ranges::equal(prompt, tokens);
  return common_length(prompt.first(prompt.size() - 1), tokens) < least_reuse ||
         (is_repeated && server.is_recurrent() && !server.saves_checkpoints());
}

void Slot::forget() { *this = {.used = used, .is_busy = is_busy}; }

void Slot::record(SlotRequest done, int status, const ReplyCounts& counts,
                  const ServerTraits& server) {
  used = Clock::now();
  if (status >= kFirstErrorStatus && status < kFirstServerErrorStatus) return;
  const bool was_opaque = request.kind == SlotRequest::Kind::kOpaque;
  const bool was_unsure = is_unsure;
  const auto size = static_cast<uint32_t>(done.tokens.size());
  if (size == 0) {
    forget();
    most_tokens = server.props.context_tokens / server.props.slots;
    request = std::move(done);
    return;
  }
  const uint32_t common = common_length(done.tokens, tokens);
  const auto reused =
      static_cast<uint32_t>(counts.reused_tokens.value_or(supply(done.tokens, server)));
  if (counts.reused_tokens == 0) forget();
  // More than the common tokens come from --cache-reuse, or from the server's own cache in memory.
  if (reused > common && (was_opaque || reused > most_tokens || common < tokens.size()))
    may_be_shifted = true;
  const bool is_whole = status != 0 && status < kFirstErrorStatus;
  const double generated =
      is_whole && counts.generated_tokens ? std::max(*counts.generated_tokens, 1.0) - 1
      : counts.bytes != 0 && status == 0
          ? static_cast<double>(counts.bytes) / kLeastEventBytes + kRingSlackTokens
          : server.props.context_tokens;
  most_tokens =
      static_cast<uint32_t>(std::min<double>(size + generated, server.props.context_tokens));
  stored_tokens = std::min({stored_tokens, common, reused});
  std::erase_if(checkpoints, [&](uint32_t checkpoint) { return checkpoint > reused; });
  if (server.makes_checkpoints && size > kTailTokens)
    checkpoints.push_back(std::max(size - kTailTokens, reused));
  most_checkpoints = std::min(most_checkpoints + kCheckpointsInPrompt +
                                  (size - std::min(reused, size)) / kLeastCheckpointStep,
                              kMostCheckpoints);
  tokens = done.tokens;
  request = std::move(done);
  is_unsaved = true;
  is_unsure = was_unsure || (!is_whole && counts.bytes == 0) || status >= kFirstServerErrorStatus;
  lacks_boundaries = !server.rewinds();
  failed_saves = 0;
}

}  // namespace kvtrie
