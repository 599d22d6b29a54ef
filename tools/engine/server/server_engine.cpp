#include "tools/engine/server/server_engine.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "format/session/token_index.h"
#include "tools/engine/server/completions.h"
#include "tools/engine/server/disguise.h"
#include "tools/engine/server/slot_sample.h"
#include "tools/engine/server/slot_transfer.h"
#include "tools/formats/llama/llama_restore.h"

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;

// This is llama.cpp's usual micro-batch.
constexpr size_t kBatchTokens = 512;
// A server makes up to this many checkpoints for each request, and by default keeps this many.
constexpr uint32_t kCheckpointsOfRequest = 3;
constexpr uint32_t kMostCheckpoints = 32;

// The sections follow the list of tokens, and the count of media if that list is packed.
Extent body_of(const LlamaState& state) {
  const uint64_t start = state.tokens_offset +
                         (uint64_t{state.tokens} + (state.packed_tokens ? 1 : 0)) * sizeof(Token);
  return {.offset = start, .size_bytes = state.body.back().end - start};
}

class ServerEngine final : public Engine {
 public:
  ServerEngine(std::shared_ptr<ServerAccess> access, const ModelSpec& model)
      : access_(std::move(access)), model_(model), header_(model.header().value()) {}

  bool gives_logits() const override { return false; }
  uint32_t vocabulary() const override { return static_cast<uint32_t>(header_.vocabulary); }
  uint32_t trained_tokens() const override {
    return static_cast<uint32_t>(std::min<uint64_t>(header_.number("context_length"), kMaxRows));
  }
  bool extends_positions() const override {
    return !header_.tensors.contains("position_embd.weight");
  }
  uint32_t window() const override { return model_.window(); }

  std::vector<Token> tokenize(std::string_view text, bool at_start) const override {
    return call("/tokenize", {{"content", text}, {"add_special", at_start}}).at("tokens");
  }

  // The server always spells out special tokens, and replaces half a character.
  std::string text_of(Token token, bool /*special*/) const override {
    if (!texts_.contains(token))
      texts_[token] = call("/detokenize", {{"tokens", Json::array({token})}}).at("content");
    return texts_[token];
  }

  std::string format_chat(const Chat& chat) const override {
    Json body =
        chat.request.empty() ? Json{{"messages", Json::array()}} : Json::parse(chat.request);
    for (const ChatMessage& message :
         chat.request.empty() ? std::span(chat.messages) : std::span<const ChatMessage>())
      body["messages"].push_back({{"role", message.role}, {"content", message.content}});
    body["add_generation_prompt"] = chat.opens_reply;
    return call("/apply-template", body).at("prompt");
  }

  std::optional<ContextOptions> fixed_context() override {
    if (!access_->has_fixed_context()) return std::nullopt;
    ContextOptions options;
    // A server wants room for a token after the prompt.
    step([&](const HeldSlot& slot) { options.tokens = slot.client.props().context_tokens - 1; });
    const CellGroup* const group = sample().first_attention();
    if (group == nullptr) return options;
    options.key_type = ggml_type_of(group->keys.front().type);
    options.value_type =
        ggml_type_of((group->values.empty() ? group->keys : group->values).front().type);
    return options;
  }

  void open_context(const ContextOptions& options) override {
    access_->open_context(options);
    if (!access_->has_fixed_context()) sample_.reset();
    sample();
  }

  void clear() override {
    tokens_.clear();
    loaded_.reset();
    loaded_tokens_ = 0;
    held_.reset();
    is_trial_ = false;
  }

  void decode(std::span<const Token> tokens) override {
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    step_after(tokens_.size(), {});
  }

  // The request that generates must run the last token itself, as a recurrent state cannot go back.
  void decode_prompt_end(std::span<const Token> tokens) override {
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    step_after(tokens_.size() - 1, {});
  }

  std::vector<LikeliestTokens> predict_likeliest(std::span<const Token> tokens,
                                                 size_t stride) override {
    std::vector<LikeliestTokens> lists;
    // The divergence falls along a continuation, so each stride is judged near its middle.
    for (size_t first = 0, end = (stride + 1) / 2; first < tokens.size();
         first = end, end += stride) {
      const size_t held = tokens_.size();
      const std::span<const Token> some =
          tokens.subspan(first, std::min(end, tokens.size()) - first);
      tokens_.insert(tokens_.end(), some.begin(), some.end());
      if (end > tokens.size() && !lists.empty()) break;
      const bool draws_next = stride == 1 && end < tokens.size() && is_plain(tokens[end]);
      const Token drawn = draws_next ? tokens[end] : plain_token();
      step_after(held, [&](const HeldSlot& slot) {
        lists.push_back(predict_after(slot, prompt_up_to(tokens_.size()), drawn));
        note_run(tokens_.size());
      });
      if (!draws_next && end < tokens.size()) estimate_next(tokens[end], lists.back());
    }
    return lists;
  }

  size_t state_bytes() override {
    save();
    return saved_body_.size_bytes;
  }
  uint32_t state_version() const override { return sample_.value().version; }
  void save_state(ByteSpan state) override {
    std::exchange(saved_, nullptr)->file().read(saved_body_.offset, state);
  }

  void load_state(ByteView state, std::span<const Token> tokens, StateUse use) override {
    const LlamaState& like = sample();
    clear();
    is_trial_ = use == StateUse::kTrial;
    tokens_ = is_trial_ ? disguised_tokens(tokens.size(), vocabulary())
                        : std::vector(tokens.begin(), tokens.end());
    Bytes header;
    ByteWriter out(header);
    write_slot_header(out, like.version, like.packed_tokens, tokens_);
    loaded_ = access_->create_file(header.size() + state.size());
    loaded_->file().write(0, header);
    loaded_->file().write(header.size(), state);
    loaded_tokens_ = tokens.size();
    step_after(tokens_.size(), {});
  }

  std::vector<Token> generate(const SamplingOptions& options, std::span<const Token> /*history*/,
                              uint32_t most, const GenerationListener& listener) override {
    const size_t start = tokens_.size();
    StreamedReply reply;
    step_after(start - 1, [&](const HeldSlot& slot) {
      reply = stream_reply(slot, prompt_up_to(start), options, most, listener.on_text);
      note_run(start);
    });
    std::vector<Token> drawn = reply.tokens;
    if (drawn.size() != reply.drawn) {
      drawn = save();
      drawn.erase(drawn.begin(), drawn.begin() + static_cast<ptrdiff_t>(start));
      if (reply.has_last) drawn.push_back(reply.tokens.back());
      // A last token that is half a character is lost, so the slot is one ahead of what is known.
      if (!reply.has_last) held_.reset();
    }
    for (const Token token : std::span(drawn).first(std::max<size_t>(drawn.size(), 1) - 1)) {
      tokens_.push_back(token);
      listener.on_run(token, {});
    }
    if (held_) held_ = tokens_.size();
    return drawn;
  }

 private:
  using Step = std::function<void(const HeldSlot&)>;

  void step(const Step& work) const {
    access_->with_slot([&](const HeldSlot& slot) {
      if (slot.is_new) held_.reset();
      try {
        work(slot);
      } catch (const Json::exception& error) {
        fail(ErrorKind::kUnsupported, "the server does not answer as llama-server does: {}",
             error.what());
      }
    });
  }

  Json call(const std::string& route, const Json& body) const {
    Json reply;
    step([&](const HeldSlot& slot) { reply = slot.client.call(route, body.dump()); });
    return reply;
  }

  // Brings the slot to at least `count` tokens, and then takes the step `last`, if there is one.
  void step_after(size_t count, const Step& last) {
    const Token drawn = plain_token();
    for (bool is_done = false; !is_done;) {
      step([&](const HeldSlot& slot) {
        if (!held_) {
          // With a draft model, some builds abort on a restore into a slot that is not empty.
          slot.client.erase(slot.id);
          if (loaded_)
            restore_slot(slot.client, slot.id, *loaded_, static_cast<uint32_t>(loaded_tokens_));
          held_ = loaded_tokens_;
          checkpoints_ = 0;
        } else if (*held_ < count) {
          const size_t end = std::min(count, *held_ + kBatchTokens);
          run_prompt(slot, prompt_up_to(end), drawn);
          note_run(end);
        } else {
          is_done = true;
          if (last) last(slot);
        }
        is_done = is_done || (!last && held_ >= count);
      });
    }
  }

  SlotPrompt prompt_up_to(size_t end) const {
    return {.tokens = std::span(tokens_).first(end),
            .held = held_.value_or(0),
            .must_reuse = is_trial_};
  }

  void note_run(size_t end) {
    held_ = end;
    checkpoints_ = std::min(checkpoints_ + kCheckpointsOfRequest, kMostCheckpoints);
  }

  // Returns whether the server can be made to draw the token with no ill effect.
  bool is_plain(Token token) const {
    const std::string text = text_of(token, true);
    return !text.empty() && text.find_first_of("<[") == std::string::npos &&
           text.find("\uFFFD") == std::string::npos;
  }

  Token last_token_of(std::string_view text) const {
    const std::vector<Token> tokens = tokenize(text, false);
    if (tokens.empty()) fail(ErrorKind::kUnsupported, "the server's model has no tokenizer");
    return tokens.back();
  }

  Token plain_token() {
    if (!plain_token_) plain_token_ = last_token_of("a");
    return *plain_token_;
  }

  // A token that is not listed is taken to be as likely as the last that is.
  static void estimate_next(Token next, LikeliestTokens& list) {
    const auto found = std::ranges::find(list.listed, next, &std::pair<Token, float>::first);
    list.next_log_probability = (found != list.listed.end() ? *found : list.listed.back()).second;
  }

  static Import save_into(SlotFile& file, const HeldSlot& slot) {
    std::optional<Import> import = save_slot(slot.client, slot.id, file);
    if (!import) fail(ErrorKind::kUnsupported, "the server keeps no tokens in its slots");
    return std::move(*import);
  }

  const LlamaState& sample() {
    if (sample_) return *sample_;
    const Token drawn = plain_token();
    const std::shared_ptr<SlotFile> file = access_->create_file(0);
    step([&](const HeldSlot& slot) {
      held_.reset();
      slot.client.erase(slot.id);
      run_prompt(slot, {.tokens = kSampleTokens}, drawn);
      sample_ = save_into(*file, slot).llama;
    });
    sample_bytes_ = file->file().size();
    model_.check_fit(sample_.value(), "the server's slot");
    return sample_.value();
  }

  // Has the server save the slot, and returns the tokens that it lists.
  std::vector<Token> save() {
    saved_.reset();
    const LlamaState& like = sample();
    const auto count = static_cast<uint32_t>(tokens_.size());
    saved_ = access_->create_file(most_slot_bytes(
        like, sample_bytes_, {.tokens = count, .checkpoints = checkpoints_, .window = window()}));
    Import import;
    step_after(count, [&](const HeldSlot& slot) { import = save_into(*saved_, slot); });
    if (common_length(import.tokens, tokens_) != count)
      fail(ErrorKind::kIo, "the server's slot has other tokens; another client may have taken it");
    saved_body_ = body_of(import.llama.value());
    return std::move(import.tokens);
  }

  std::shared_ptr<ServerAccess> access_;
  const ModelSpec& model_;
  const GgufModel& header_;
  mutable std::map<Token, std::string> texts_;
  std::optional<Token> plain_token_;
  std::optional<LlamaState> sample_;
  uint64_t sample_bytes_ = 0;

  // The sequence is the loaded state, if there is one, and then the rest of these tokens.
  std::vector<Token> tokens_;
  std::shared_ptr<SlotFile> loaded_;
  size_t loaded_tokens_ = 0;
  bool is_trial_ = false;
  // The slot holds this many of them. This is empty if it may hold anything.
  mutable std::optional<size_t> held_;
  uint32_t checkpoints_ = 0;

  std::shared_ptr<SlotFile> saved_;
  Extent saved_body_;
};

}  // namespace

std::unique_ptr<Engine> make_server_engine(std::shared_ptr<ServerAccess> access,
                                           const ModelSpec& model) {
  return std::make_unique<ServerEngine>(std::move(access), model);
}

}  // namespace kvtrie
