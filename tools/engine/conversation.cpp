#include "tools/engine/conversation.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace kvtrie {
namespace {

// llama.cpp pads its caches to this many cells.
constexpr uint32_t kCellPadding = 256;

}  // namespace

bool environment_disables_rotation() {
  static const char* const kValue = std::getenv("LLAMA_ATTN_ROT_DISABLE");
  static const bool kDisabled = kValue != nullptr && std::strtol(kValue, nullptr, 10) != 0;
  return kDisabled;
}

uint32_t padded_context(uint32_t cells) {
  return (cells + kCellPadding - 1) / kCellPadding * kCellPadding;
}

bool CacheOptions::admits(const StoredState& stored) const {
  if (stored.state.first_attention() == nullptr) return true;
  const auto [key, value, transposed] = stored.recipe();
  const Rotation recorded = stored.session.info.identity.rotation;
  const bool rotation_fits = !stored.state.is_quantised() || rotation == Rotation::kUnknown ||
                             recorded == Rotation::kUnknown || rotation == recorded;
  return key_type.value_or(key) == key && value_type.value_or(value) == value && rotation_fits;
}

// An open context that is large enough is kept. For a LongRoPE model the size is also the only way
// to choose the factors.
uint32_t Conversation::context_size(uint32_t room, const StoredState* stored) const {
  if (cache_.fixed_tokens) return *cache_.fixed_tokens;
  const uint32_t needed = padded_context(std::max(room, 2U));
  const uint32_t size = std::max(needed, context_ ? context_->tokens : 0);
  const LongRope rule = cache_.long_rope;
  if (!rule) return size;
  const RopeFactors own = stored != nullptr ? likely_factors(*stored) : RopeFactors::kUnknown;
  const RopeFactors wanted = own != RopeFactors::kUnknown ? own : cache_.rope_factors;
  if (wanted == RopeFactors::kLong) return std::max(size, padded_context(rule.original_tokens + 1));
  return rule.factors_for(size) == RopeFactors::kShort ? size : needed;
}

RopeFactors Conversation::likely_factors(const StoredState& stored) const {
  const SessionInfo& info = stored.session.info;
  if (!cache_.long_rope || info.is_tokens_only()) return RopeFactors::kUnknown;
  const RopeFactors known = cache_.long_rope.factors_of(info);
  if (known != RopeFactors::kUnknown || info.origin != Origin::kComputed) return known;
  // Release 1.0 recorded no factors, and opened a context no larger than the session needed.
  return cache_.long_rope.factors_for(padded_context(stored.cached_tokens));
}

bool Conversation::has_factors_of(const StoredState& stored) const {
  const RopeFactors likely = likely_factors(stored);
  return likely == RopeFactors::kUnknown || likely == rope_factors_;
}

uint32_t Conversation::most_tokens_after(const StoredState& stored) const {
  if (likely_factors(stored) != RopeFactors::kShort) return kMaxRows;
  return cache_.long_rope.original_tokens / kCellPadding * kCellPadding;
}

void Conversation::start(uint32_t room, const StoredState* stored) {
  const Recipe recipe = stored != nullptr ? stored->recipe() : Recipe();
  Rotation rotation = cache_.rotation;
  ContextOptions wanted{.tokens = context_size(room, stored),
                        .key_type = ggml_type_of(cache_.key_type.value_or(recipe.keys)),
                        .value_type = ggml_type_of(cache_.value_type.value_or(recipe.values)),
                        .flash_attention = cache_.flash_attention};
  // The attention that the session was computed with gives the numbers that its engine would.
  if (!wanted.flash_attention && recipe.transposed) wanted.flash_attention = false;
  if (rotation == Rotation::kUnknown && (is_quantised(recipe.keys) || is_quantised(recipe.values)))
    rotation = stored->session.info.identity.rotation;
  const bool by_default = !environment_disables_rotation();  // read before the engine sets it
  wanted.rotation = rotation == Rotation::kUnknown ? by_default : rotation == Rotation::kOn;

  if (context_ != wanted) {
    context_.reset();
    dialect_.reset();
    engine_.open_context(wanted);
    context_ = wanted;
  }
  engine_.clear();
  tokens_.clear();
  record_.reset();
  origin_ = Origin::kComputed;
  rope_factors_ = cache_.long_rope.factors_for(wanted.tokens);
}

const EngineDialect& Conversation::dialect() {
  if (!dialect_) {
    // Build numbers and versions do not tell the layout, so the engine is asked for a sample.
    engine_.decode(std::array<Token, 2>{0, 0});
    const ByteSpan sample = buffer_.take(engine_.state_bytes());
    engine_.save_state(sample);
    engine_.clear();
    const uint32_t window_cells =
        padded_context(engine_.window() + static_cast<uint32_t>(batch_tokens()));
    dialect_ = {.prefix = Bytes(sample.data(), sample.data() + llama_blob_prefix_bytes(sample)),
                .body = read_llama_blob(sample, engine_.state_version()),
                .window = engine_.window(),
                .window_cells = options_.full_window ? UINT32_MAX : window_cells};
  }
  return *dialect_;
}

void Conversation::load_trial(ByteView file) {
  ByteReader in(file, "a saved state");
  in.bytes(2 * sizeof(uint32_t));
  tokens_.resize(in.u32());
  const ByteView list = in.bytes(tokens_.size() * sizeof(Token));
  std::memcpy(tokens_.data(), list.data(), list.size());
  const ByteView body = file.subspan(static_cast<size_t>(list.data() - file.data()) + list.size());
  engine_.clear();
  const Bytes& prefix = dialect().prefix;
  if (prefix.empty()) return engine_.load_state(body, tokens_, StateUse::kTrial);
  const ByteSpan state = buffer_.take(prefix.size() + body.size());
  std::ranges::copy(body, std::ranges::copy(prefix, state.begin()).out);
  engine_.load_state(state, tokens_, StateUse::kTrial);
}

void Conversation::restore(SessionReader& reader, const StoredState& stored, uint32_t count,
                           StateUse use) {
  if (!has_factors_of(stored))
    stored.refuse(ErrorKind::kUnsupported, "its RoPE factors are for a smaller context");
  const EngineDialect& layout = dialect();
  engine_.rest();
  const ByteView state = write_engine_state(reader, stored, count, layout, buffer_);
  tokens_.assign(stored.tokens.begin(), stored.tokens.begin() + count);
  engine_.load_state(state, tokens_, use);
  if (record_) resume_record(stored, state);
  buffer_ = {};
  const SessionInfo& info = stored.session.info;
  origin_ = info.is_lossy() ? std::max(info.origin, Origin::kContinued) : info.origin;
  if (cache_.long_rope.factors_of(info) == RopeFactors::kUnknown)
    rope_factors_ = RopeFactors::kUnknown;
}

// No cache holds logits, so the last token is run again, and then the state is loaded again.
void Conversation::resume_record(const StoredState& stored, ByteView state) {
  Surprisals known = stored.session.surprisals;
  known.resize(std::min(known.size(), tokens_.size()));
  if (record_.emplace(std::move(known)).surprisals().size() < tokens_.size()) return;
  const std::span<const float> logits =
      engine_.predict_again(tokens_.back(), static_cast<uint32_t>(tokens_.size() - 1));
  if (!logits.empty()) record_->set_next_logits(logits);
  engine_.clear();
  engine_.load_state(state, tokens_, StateUse::kReal);
}

void Conversation::append(std::span<const Token> tokens,
                          const std::function<void(size_t)>& on_batch, bool ends_prompt) {
  while (!tokens.empty()) {
    const std::span<const Token> batch = tokens.first(std::min(batch_tokens(), tokens.size()));
    if (record_ && record_->reaches(tokens_.size())) {
      record_->add(batch, engine_.predict(batch));
    } else if (ends_prompt && batch.size() == tokens.size()) {
      engine_.decode_prompt_end(batch);
    } else {
      engine_.decode(batch);
    }
    tokens_.insert(tokens_.end(), batch.begin(), batch.end());
    tokens = tokens.subspan(batch.size());
    on_batch(batch.size());
  }
}

std::vector<Token> Conversation::generate(const SamplingOptions& options, uint32_t most,
                                          const std::function<void(std::string_view)>& on_text) {
  if (most == 0) return {};
  const auto on_run = [&](Token token, std::span<const float> logits) {
    if (record_ && record_->reaches(tokens_.size())) record_->add({&token, 1}, logits);
    tokens_.push_back(token);
  };
  return engine_.generate(options, std::vector(tokens_), most,
                          {.on_text = on_text, .on_run = on_run});
}

Predictions Conversation::predict(std::span<const Token> tokens, size_t stride) {
  if (engine_.gives_logits()) return {logits_after(tokens), tokens};
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  return Predictions(engine_.predict_likeliest(tokens, stride));
}

std::vector<float> Conversation::logits_after(std::span<const Token> tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  std::vector<float> all;
  all.reserve(tokens.size() * engine_.vocabulary());
  for (size_t first = 0; first < tokens.size(); first += batch_tokens()) {
    const std::span<const float> logits =
        engine_.predict(tokens.subspan(first, std::min(batch_tokens(), tokens.size() - first)));
    all.insert(all.end(), logits.begin(), logits.end());
  }
  return all;
}

std::vector<PlaneGradient> Conversation::probe(std::span<const Token> tokens, float temperature,
                                               const LinearAlgebra& algebra) {
  std::vector<PlaneGradient> gradients =
      engine_.probe(tokens, tokens_.size(), temperature, algebra);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  return gradients;
}

Rotation Conversation::rotation() const {
  return context_ && !context_->rotation ? Rotation::kOff : Rotation::kOn;
}

ByteView Conversation::save() {
  const size_t state_bytes = engine_.state_bytes();
  Bytes header;
  ByteWriter out(header);
  write_slot_header(out, engine_.state_version(), false, tokens_);
  const ByteSpan room = buffer_.take(header.size() + state_bytes);
  const ByteSpan state = room.subspan(header.size());
  engine_.save_state(state);
  // The file's header takes the place of the prefix that the state has in memory.
  const ByteSpan file = room.subspan(llama_blob_prefix_bytes(state));
  std::ranges::copy(header, file.begin());
  return file;
}

}  // namespace kvtrie
