#include "tools/engine/measuring.h"

namespace kvtrie {
namespace {

// Fewer would say next to nothing.
constexpr uint32_t kLeastRoom = 16;

// Drawn with a fixed seed, so that a measure can be repeated.
void write_on(Conversation& conversation, size_t count, std::vector<Token>& tokens,
              const ProgressToken& progress) {
  if (tokens.size() >= count) return;
  conversation.append(tokens, [&](size_t) { progress.check_cancelled(); }, true);
  std::ranges::copy(conversation.generate(
                        {.temperature = 1, .top_p = 1, .min_p = 0, .seed = 1, .ignore_end = true},
                        static_cast<uint32_t>(count - tokens.size()),
                        [&](std::string_view) { progress.check_cancelled(); }),
                    std::back_inserter(tokens));
}

}  // namespace

Fidelity measure_session(ModelRunner& run, Archive& archive, const std::string& name,
                         const Judging& judging) {
  Runtime& runtime = run.runtime();
  ProgressToken& progress = runtime.progress;
  Conversation& conversation = run.conversation();
  const StoredState stored = run.read_named(archive, name);
  const uint32_t context_tokens =
      std::min(run.context_tokens(), conversation.most_tokens_after(stored));
  uint32_t count = stored.cached_tokens;
  // No cache holds logits, so with no text the last token is run again, where it can be.
  if (!judging.text && count == stored.tokens.size() && count > 1 &&
      stored.restorable(count - 1, run.engine().window()) == count - 1)
    --count;
  if (count == 0) fail(ErrorKind::kUnsupported, "'{}' has no tokens to continue", name);
  if (count + kLeastRoom > context_tokens) {
    fail(ErrorKind::kUnsupported,
         "'{}' leaves no room in a context of {} for the tokens that would measure it", name,
         context_tokens);
  }
  const size_t most = std::min(kFidelityTokens, context_tokens - count);
  std::vector<Token> next(stored.tokens.begin() + count, stored.tokens.end());
  if (judging.text || next.empty())
    std::ranges::copy(run.engine().tokenize(judging.text.value_or("\n"), false),
                      std::back_inserter(next));
  if (next.empty()) fail(ErrorKind::kInvalidArgument, "the text has no tokens; give some, or none");
  next.resize(std::min(next.size(), most));

  progress.begin("measuring", judging.original != nullptr ? 0 : count, WorkUnit::kTokens);

  const auto scratch = ArchiveWriter::draft(scratch_path());
  const auto keep = [&](const Source& file, const std::string& key) {
    StoredState state =
        pack_for_measuring(*scratch, runtime, file, key, stored.session.info.identity.rotation);
    state.session.info.name = name;
    // The context that a state is restored into follows these two, and must be the same for both.
    state.session.info.origin = stored.session.info.origin;
    state.session.info.labels = stored.session.info.labels;
    return state;
  };
  if (judging.original == nullptr) {
    conversation.start(static_cast<uint32_t>(count + most), &stored);
    conversation.append(std::span(stored.tokens).first(count),
                        [&](size_t done) { progress.advance(done, WorkUnit::kTokens); });
  }
  const MemorySource fresh(judging.original == nullptr ? conversation.save() : ByteView());
  const Source& original = judging.original != nullptr ? *judging.original : fresh;
  const StoredState reference = keep(original, "reference");
  const StoredState flipped = keep(MemorySource(with_last_bits_flipped(original)), "flipped");
  const auto restore = [&](Archive& from, const StoredState& state) {
    restore_for_measuring(conversation, from, runtime, state, count, most);
  };
  if (!judging.text) {
    restore(*scratch, reference);
    write_on(conversation, most, next, progress);
  }
  restore(*scratch, reference);
  const Predictions expected = conversation.predict(next);
  restore(archive, stored);
  Fidelity fidelity = compare(expected, conversation.predict(next));
  restore(*scratch, flipped);
  fidelity.floor_kl = compare(expected, conversation.predict(next)).mean_kl();
  progress.end();
  return fidelity;
}

IngestPolicy::Measure measuring_with(ModelRunner& run) {
  return [&run](Archive& archive, const SessionInfo& info, const Source& original) {
    const Fidelity fidelity = measure_session(run, archive, info.name, {.original = &original});
    return Divergence{.mean_kl = fidelity.mean_kl(), .floor_kl = fidelity.floor_kl};
  };
}

}  // namespace kvtrie
