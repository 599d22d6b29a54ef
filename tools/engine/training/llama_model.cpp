#include "tools/engine/training/llama_model.h"

#include "tools/engine/stopwatch.h"

namespace kvtrie {
namespace {

// A server needs a request for each prediction, which costs about as much as prefilling a dozen
// tokens on a CPU. So it is asked after every fourth token.
constexpr size_t kPredictionStride = 4;

}  // namespace

void LlamaModel::start(size_t room) {
  conversation_.start(static_cast<uint32_t>(room), like_ ? &*like_ : nullptr);
}

void LlamaModel::load(ByteView file, size_t room) {
  start(read_llama_state(MemorySource(file)).state.value().tokens + room);
  conversation_.load_trial(file);
}

void LlamaModel::append(std::span<const Token> tokens) {
  prefill_seconds_ += seconds_for([&] {
    conversation_.append(
        tokens, [&](size_t count) { runtime_.progress.advance(count, WorkUnit::kTokens); });
  });
}

Predictions LlamaModel::predict(std::span<const Token> tokens) {
  return conversation_.predict(tokens, kPredictionStride);
}

bool LlamaModel::has_digit(Token token) const {
  return conversation_.engine().text_of(token, false).find_first_of("0123456789") !=
         std::string::npos;
}

bool LlamaModel::restore(const Passage& passage, uint32_t count) try {
  if (!passage.archive) return false;
  SessionReader reader(*passage.archive, runtime_);
  const StoredState stored = StoredState::read(reader, passage.session);
  if (!like_) like_ = stored;
  // Some servers want two more cells of a window than they need.
  const uint32_t window = conversation_.engine().window();
  if (stored.restorable(count, window == 0 ? 0 : window + 2) != count) return false;
  start(count);
  conversation_.restore(reader, stored, count);
  return true;
} catch (const Error& error) {
  // The session has other cache types or RoPE factors than the engine, or has been evicted.
  if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
  return false;
}

Bytes LlamaModel::state_after(const Passage& passage, uint32_t count) {
  if (!restore(passage, count)) {
    start(count);
    append(std::span(passage.tokens).first(count));
  }
  const ByteView file = save();
  return {file.begin(), file.end()};
}

}  // namespace kvtrie
