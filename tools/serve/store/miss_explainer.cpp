#include "tools/serve/store/miss_explainer.h"

#include "tools/library/transcript.h"

namespace kvtrie {
namespace {

// Fewer tokens are no miss. A lossy session's last 64 before a cut are computed again on purpose.
constexpr uint32_t kLeastMissedTokens = 96;

constexpr size_t kMostWaiting = 16;

// A prompt is nearly a stored one if a run of this many of its tokens, soon after the place where
// the two part, is in that too. Otherwise it is just another conversation.
constexpr size_t kRunTokens = 32;

// A clock moves the place of a difference by a few tokens, which is no new reason.
constexpr uint32_t kSamePlaceTokens = 32;

std::string cache_types(const LlamaState& state) {
  const Recipe recipe = StoredState{.state = state}.recipe();
  return recipe.keys == recipe.values
             ? std::string(traits(recipe.keys).name)
             : fmt::format("{} for K and {} for V", traits(recipe.keys).name,
                           traits(recipe.values).name);
}

// Returns why the server was not given those of the session's tokens, or nothing if no reason
// lasts.
std::string obstacle(const StoredState& stored, uint32_t common, TrustPolicy trust,
                     const ServerTraits& server) {
  const SessionInfo& info = stored.session.info;
  if (!trust.admits(info)) {
    return info.origin == Origin::kShifted ? "a stored chat has it, but its context was shifted; "
                                             "--trust any restores such chats"
           : info.has_lossy_past() ? "a stored chat has it, but is lossy; --trust lossy or --codec "
                                     "lossy restores such chats"
                                   : "a stored chat has it, but --trust leaves that out";
  }
  if (const std::string theirs = cache_types(stored.state), ours = cache_types(server.sample);
      theirs != ours) {
    return fmt::format(
        "a stored chat has it with the cache type {}, and the server has {}; -ctk and -ctv set "
        "that",
        theirs, ours);
  }
  const uint32_t restorable = SessionFinder::restorable(stored, common, server);
  if (restorable + kLeastMissedTokens > common) return {};
  return stored.usable(common, server.needed_window()) > restorable
             ? "a stored chat has it, but its pictures or sound went through another projector"
             : "a stored chat has it, but this model can go on only from a checkpoint, and there "
               "is none at that place";
}

bool agrees_again(std::span<const Token> prompt, std::span<const Token> stored, size_t common) {
  return std::ranges::any_of(std::array{kRunTokens, 2 * kRunTokens}, [&](size_t distance) {
    if (common + distance + kRunTokens > prompt.size()) return false;
    const std::span<const Token> run = prompt.subspan(common + distance, kRunTokens);
    return tokens_before_media(run) == run.size() &&
           !std::ranges::search(stored.subspan(common), run).empty();
  });
}

std::string describe_difference(Archive& archive, const StoredState& stored, uint32_t common) {
  std::string place;
  Vocabularies vocabularies(archive);
  if (const Vocabulary* const vocabulary = vocabularies.of(stored.session.info.identity)) {
    Transcript transcript(*vocabulary);
    transcript.read(stored.tokens);
    place = transcript.describe_place(common);
  }
  return fmt::format("it differs from a stored chat at token {}{}{}", common,
                     place.empty() ? "" : ", ", place);
}

}  // namespace

MissExplainer::MissExplainer(const StoreOptions& options, TrustPolicy trust, Archivist& archivist,
                             Counters& counters)
    : trust_(trust),
      archivist_(archivist),
      counters_(counters),
      repository_(options.path, runtime_, {.profiles = options.profiles}),
      thread_(std::bind_front(&MissExplainer::run, this)) {}

void MissExplainer::consider(Case next) {
  if (next.reused_tokens + kLeastMissedTokens > next.request->tokens.size()) return;
  const std::scoped_lock lock(mutex_);
  if (waiting_.size() < kMostWaiting) waiting_.push_back(std::move(next));
  woken_.notify_one();
}

// This thread keeps the usual priority. While it has the archive open, the space of a file that has
// been replaced is not freed, and nothing counts that.
void MissExplainer::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (woken_.wait(lock, stop, [&] { return !waiting_.empty(); })) {
    const Case next = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    archivist_.wait_until_stored();
    try {
      explain(next);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The search for the request has told of any trouble with the archive.
    }
    repository_.release();
    lock.lock();
  }
}

void MissExplainer::explain(const Case& one) {
  const std::span<const Token> prompt = one.request->tokens;
  const ServerTraits& server = *one.server;
  const auto common_with = [&](SessionReader&, const Session& session, uint32_t common) {
    const SessionInfo& info = session.info;
    const bool is_own_save =
        info.modified_ns > one.arrived_ns && (common == prompt.size() || common == info.tokens);
    return is_llama_format(info.format) && is_open_to(info, one.request->key_tag) && !is_own_save
               ? common
               : 0;
  };
  TrustPolicy any = TrustPolicy::at(Origin::kShifted);
  any.takes_unrecorded = false;
  const std::optional<FoundPrefix> closest = repository_.find_prefix(
      {.tokens = prompt, .model = *server.model.spec, .trust = any, .restorable = common_with});
  if (!closest || closest->tokens + kMinGainTokens < one.reused_tokens) return;

  SessionReader reader(*closest->archive, runtime_);
  const StoredState stored = StoredState::read_for_server(reader, closest->session);
  const uint32_t common = closest->tokens;
  std::string reason = common >= one.reused_tokens + kLeastMissedTokens
                           ? obstacle(stored, common, trust_, server)
                           : "";
  bool is_new = true;
  if (reason.empty()) {
    if (!agrees_again(prompt, stored.tokens, common)) return;
    reason = describe_difference(*closest->archive, stored, common);
    is_new = std::ranges::none_of(told_differences_, [&](uint32_t told) {
      return std::max(told, common) - std::min(told, common) <= kSamePlaceTokens;
    });
    if (is_new) told_differences_.push_back(common);
  }

  const std::string& model = server.model.identity.name;
  archivist_.record({.misses = {{.time_s = now_s(),
                                 .model = model,
                                 .reason = reason,
                                 .session = stored.session.info.name,
                                 .position = common}}});
  if (is_new && counters_.is_news(model + reason)) {
    counters_.note(fmt::format("a prompt missed, and reused {} of its {} tokens: {}",
                               one.reused_tokens, prompt.size(), reason));
  }
}

}  // namespace kvtrie
