#include "format/session/verify.h"
#include "tools/cli/engine_run.h"
#include "tools/cli/names.h"
#include "tools/cli/report/pack_report.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"
#include "tools/engine/stopwatch.h"

namespace kvtrie {
namespace {

constexpr int kDefaultTokens = 128;
// With -n -1 the context gets this much room, if the model allows; a KV cache is allocated whole.
constexpr uint32_t kOpenEndedTokens = 8192;

// A token may end in the middle of a character.
size_t whole_characters(std::string_view text) {
  for (size_t back = 1; back <= std::min<size_t>(3, text.size()); ++back) {
    const auto needed =
        static_cast<size_t>(std::countl_one(static_cast<uint8_t>(text[text.size() - back])));
    if (needed != 1) return needed > back ? text.size() - back : text.size();
  }
  return text.size();
}

// Eviction spares sessions that are used. This never waits, and an archive may well be read-only.
bool note_use(const std::string& path, const std::string& name, Context& context) try {
  context.close();
  const auto give_up = [] { fail(ErrorKind::kIo, "busy"); };
  const auto archive =
      ArchiveWriter::open(path, {.create = false, .on_wait = give_up}, context.files());
  archive->transact([&] {
    if (archive->find_session(name))
      archive->put_use(name, {.count = archive->read_use(name).count + 1, .last_s = now_s()});
  });
  return true;
} catch (const Error&) {
  return false;
}

class Resume final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [NAME] --model GGUF", 1, 2,
            "Restores the session NAME, adds the text of --prompt or --file, and generates. With "
            "no NAME the\n"
            "text is the whole prompt, and its longest stored prefix is restored.",
            "kvtrie resume chats.kvt monday.bin --model model.gguf --chat --prompt 'Sum that up.'"};
  }

  void declare(Options& options) override {
    options.number("n-predict,n", limit_, -1, static_cast<int>(kMaxRows),
                   "tokens to generate (default: 128; -1: up to 8192)");
    options.flag("chat", chat_,
                 "the text is a user's message, to be put in the model's chat template");
    options.text("save", "NAME", save_, "store the result as a session");
    options.number("temp", sampling_.temperature, -1.0F, 100.0F,
                   "temperature; 0 always takes the likeliest token (default: 0.8)");
    options.value(
        "seed,s", "N",
        [this](const std::string& word) {
          sampling_.seed = static_cast<uint32_t>(
              static_cast<int64_t>(Options::parse_number("seed", word, -1, UINT32_MAX, true)));
        },
        "seed for sampling (default: -1, random)");
    options.number("top-k", sampling_.top_k, 0, INT32_MAX, "as in llama.cpp (default: 40)");
    options.number("top-p", sampling_.top_p, 0.0F, 1.0F, "as in llama.cpp (default: 0.95)");
    options.number("min-p", sampling_.min_p, 0.0F, 1.0F, "as in llama.cpp (default: 0.05)");
    options.number("repeat-penalty", sampling_.repeat_penalty, 0.01F, 100.0F,
                   "as in llama.cpp (default: 1)");
    options.number("repeat-last-n", sampling_.repeat_last_n, 0, 1 << 20,
                   "as in llama.cpp (default: 64)");
    options.flag("ignore-eos", sampling_.ignore_end, "never end the reply early");
    run_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const std::string text = run_.read_prompt().value_or("");
    if (operands.size() == 1 && !run_.has_prompt())
      fail(ErrorKind::kInvalidArgument, "resume needs a session's name, or --prompt or --file");
    if (save_) check_new_name(*save_);
    Archive& archive = context.read(operands[0]);
    if (save_ && !run_.replaces() && archive.find_session(*save_)) {
      fail(ErrorKind::kInvalidArgument,
           "{} already has a session '{}'; give --replace, or --save another name", operands[0],
           *save_);
    }
    if (operands.size() == 2 && !run_.model().model())
      refuse_if_it_needs_model(context.runtime(),
                               archive.read_info(archive.require_session(operands[1])));
    run_.identify_model(context);
    run_.set_stores(save_.has_value());
    if (save_) run_.store_flags().coding.check_bases(&archive, run_.identity(), *save_);
    std::optional<StoredState> stored;
    const double read_seconds = seconds_for([&] {
      if (operands.size() == 2) stored = run_.read_named(archive, operands[1], context);
    });
    recomputed_ = stored && stored->session.info.is_tokens_only();
    if (recomputed_) warn_recomputed(context, operands[1]);
    run_.load_engine(context);

    const std::vector<Token> prompt =
        whole_prompt(stored ? stored->tokens : std::vector<Token>(), text);
    run_.check_length(prompt.size(), "the prompt");
    // No cache holds logits, so the last token must be run, unless nothing is to be generated.
    const size_t most = limit_ == 0 ? prompt.size() : prompt.size() - 1;
    if (!stored) {
      stored = run_.find_prefix(archive, prompt, most, context);
    } else if (stored->cached_tokens > 1 && run_.usable(*stored, prompt, most) == 0) {
      context.warn(
          fmt::format("'{}' cannot be rewound by a token, so it is prefilled again; some --prompt "
                      "text avoids that",
                      operands[1]));
    }
    const uint32_t wanted = limit_ < 0 ? kOpenEndedTokens : static_cast<uint32_t>(limit_);
    const uint32_t room =
        std::min(wanted, run_.context_tokens() - static_cast<uint32_t>(prompt.size()));
    Prefill prefill = run_.prefill(&archive, stored, prompt, most, room, context);
    if (recomputed_) prefill.restore_seconds = read_seconds;
    if (!context.wants_json()) context.note(prefill.describe());
    generate(room, context);
    if (room < wanted && generated_.size() == room)
      context.warn("the context is full; --ctx-size raises its size");

    if (prefill.restored_tokens != 0) note_use(operands[0], prefill.restored_from, context);
    finish(operands[0], prefill, context);
  }

 private:
  std::vector<Token> whole_prompt(std::vector<Token> tokens, std::string text) {
    Engine& engine = run_.engine();
    if (chat_) {
      // What the template adds for one more message is the difference between two formattings.
      std::vector<ChatMessage> messages;
      if (!tokens.empty())
        messages = {{.role = "user", .content = "?"}, {.role = "assistant", .content = "!"}};
      const std::string before = messages.empty() ? "" : engine.format_chat(messages, false);
      messages.push_back({.role = "user", .content = text});
      text = engine.format_chat(messages, true).substr(before.size());
      if (!tokens.empty())
        text = missing_turn_end(tokens, before.substr(before.rfind('!') + 1)) + text;
    }
    std::ranges::copy(engine.tokenize(text, tokens.empty()), std::back_inserter(tokens));
    return tokens;
  }

  // A saved reply may stop before, inside or after the text that closes a turn.
  std::string missing_turn_end(std::span<const Token> tokens, const std::string& turn_end) {
    std::string tail;
    for (size_t i = tokens.size(); i-- > 0 && tail.size() < turn_end.size();)
      tail.insert(0, run_.engine().text_of(tokens[i], true));
    size_t present = turn_end.size();
    while (!tail.ends_with(std::string_view(turn_end).substr(0, present))) --present;
    return turn_end.substr(present);
  }

  void generate(uint32_t most, Context& context) {
    Engine& engine = run_.engine();
    engine.start_sampling(sampling_, run_.conversation().tokens());
    size_t shown = 0;
    const auto show_until = [&](size_t end) {
      const std::string_view part = std::string_view(text_).substr(shown, end - shown);
      shown = end;
      if (!context.wants_json())
        context.print(context.environment().out_is_terminal ? printable(part, true)
                                                            : std::string(part));
    };
    for (bool done = most == 0; !done;) {
      const Token token = generated_.emplace_back(engine.sample());
      done = generated_.size() == most || engine.ends_reply(token);
      text_ += engine.text_of(token, false);
      show_until(std::max(shown, whole_characters(text_)));
      if (!done || save_)
        run_.conversation().append({&token, 1},
                                   [&](size_t) { context.progress().check_cancelled(); });
    }
    show_until(text_.size());
    if (!context.wants_json() && !text_.empty()) context.print("\n");
  }

  void finish(const std::string& path, const Prefill& prefill, Context& context) {
    Json result{{"text", text_}, {"generated", generated_}};
    result.update(prefill.json());
    result["restored_from"] = prefill.restored_tokens != 0 ? Json(prefill.restored_from) : Json();
    result["recomputed"] = recomputed_;
    if (save_) {
      uint64_t bytes_added = 0;
      const PackResult saved = run_.store(path, *save_, bytes_added, context);
      result["saved"] = json_of(saved);
      result["bytes_added"] = bytes_added;
      note_codecs(context, run_.store_flags().coding, {&saved, 1});
      if (!context.wants_json())
        context.note(fmt::format("saved as '{}', which added {}", *save_, human_size(bytes_added)));
    }
    if (context.wants_json()) context.print_json(result);
  }

  int limit_ = kDefaultTokens;
  bool chat_ = false;
  bool recomputed_ = false;
  std::optional<std::string> save_;
  SamplingOptions sampling_;
  EngineRun run_;
  std::vector<Token> generated_;
  std::string text_;
};

}  // namespace

std::unique_ptr<Command> make_resume() { return std::make_unique<Resume>(); }

}  // namespace kvtrie
