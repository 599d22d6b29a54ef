#include "tools/cli/engine_run.h"

#include <algorithm>

#include "tools/cli/measured_commit.h"
#include "tools/cli/terminal/text.h"
#include "tools/engine/stopwatch.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

void declare_type(Options& options, std::string_view name, std::optional<ElementType>& type) {
  std::vector<std::string> words;
  std::vector<ElementType> types;
  for (const ElementType each : kElementTypes) {
    if (!is_llama_cache_type(each)) continue;
    words.emplace_back(traits(each).name);
    types.push_back(each);
  }
  options.choice(
      name, words, [&type, types](size_t i) { type = types[i]; },
      "by default the stored session's type, or f16");
}

}  // namespace

void warn_recomputed(Context& context, const std::string& name) {
  context.warn(fmt::format(
      "'{}' has only its tokens, so its cache is recomputed, and is not the original bytes", name));
}

Prefill& Prefill::operator+=(const Prefill& other) {
  restored_tokens += other.restored_tokens;
  prefilled_tokens += other.prefilled_tokens;
  restore_seconds += other.restore_seconds;
  prefill_seconds += other.prefill_seconds;
  return *this;
}

Json Prefill::json() const {
  return {{"restored_tokens", restored_tokens},
          {"prefilled_tokens", prefilled_tokens},
          {"restore_seconds", restore_seconds},
          {"prefill_seconds", prefill_seconds}};
}

std::string Prefill::describe() const {
  const std::string prefilled =
      fmt::format("prefilled {} in {:.2f} s", counted(prefilled_tokens, "token"), prefill_seconds);
  if (restored_tokens == 0) return "restored 0 tokens, and " + prefilled;
  return fmt::format("restored {} from '{}' in {:.2f} s, and {}", counted(restored_tokens, "token"),
                     restored_from, restore_seconds, prefilled);
}

void EngineRun::declare_text(Options& options, const char* help) {
  options.text("prompt,p", "TEXT", prompt_, help);
  options.text("file,f", "FILE", file_, "a file with the text, or - for standard input");
}

void EngineRun::declare_storing(Options& options) {
  store_.declare(options);
  model_.declare(options);
}

void EngineRun::declare(Options& options) {
  declare_text(options, "the text");
  declare_trust(
      options, trust_,
      "which sessions may supply a prefix; the default, imported, leaves out files that may be "
      "context-shifted or have no recorded model, continuations of lossy sessions, and lossy ones "
      "if the result is stored exactly");
  options.flag(
      "no-surprisal", no_surprisal_,
      "do not record how likely each token is, which `inspect` shows and which slows a prefill");
  store_.declare(options);
  declare_engine(options);
}

void EngineRun::declare_engine(Options& options) {
  model_.declare(options);
  options.number("ctx-size,c", context_tokens_, 1U, kMaxRows,
                 "the most tokens to allow (default: the model's training length)");
  options.number("batch-size,b", engine_options_.batch_tokens, 2U, 1U << 20, "as in llama.cpp");
  options.number("ubatch-size,ub", engine_options_.micro_batch_tokens, 1U, 1U << 20,
                 "as in llama.cpp");
  declare_type(options, "cache-type-k,ctk", cache_.key_type);
  declare_type(options, "cache-type-v,ctv", cache_.value_type);
  options.choice(
      "flash-attn,fa", {"off", "on", "auto"},
      [this](size_t i) {
        if (i < 2) cache_.flash_attention = i == 1;
      },
      "by default as for the stored session");
  options.flag("swa-full", engine_options_.full_window,
               "keep all of a sliding-window cache, so that any prefix can be restored");
  options.number("gpu-layers,ngl", engine_options_.gpu_layers, -1, 1 << 20, "as in llama.cpp");
  options.flag("verbose,v", engine_options_.verbose, "show llama.cpp's log");
}

std::optional<std::string> EngineRun::read_prompt() const {
  if (prompt_ && file_) fail(ErrorKind::kInvalidArgument, "give --prompt or --file, not both");
  if (prompt_) check_utf8(*prompt_, "--prompt");
  return file_ ? read_text_file(*file_) : prompt_;
}

void EngineRun::identify_model(Context& context, bool required) {
  if (required && !model_.model())
    fail(ErrorKind::kInvalidArgument, "this command runs a model; give --model FILE.gguf");
  model_.load(context);
  store_.coding.load(context, identity());
  cache_.rotation = identity().rotation;
}

StoredState EngineRun::read_named(Archive& archive, const std::string& name,
                                  Context& context) const {
  const std::string owner = "'" + name + "'";
  const SessionEntry entry = archive.require_session(name);
  Session session = naming_damage(owner, [&] { return archive.read_session(entry); });
  const ModelIdentity recorded = session.info.identity;
  model_.check_same(session.info);
  SessionReader reader(archive, context.runtime());
  const bool runs_model = !session.info.has_tokens_in_trie();
  if (runs_model) context.progress().begin("decoding the tokens", session.info.source_bytes);
  StoredState stored = StoredState::read(reader, std::move(session));
  if (runs_model) context.progress().end();
  if (!recorded.is_known() && !stored.state.body.empty()) model_.check_fit(stored.state, owner);
  model_.check_tokens(stored.tokens, owner);
  if (!cache_.admits(stored)) {
    fail(ErrorKind::kModelMismatch,
         "{} has other cache types or another rotation; leave out --cache-type-k, --cache-type-v "
         "and --rotation",
         owner);
  }
  if (!recorded.is_known()) {
    context.warn(
        fmt::format("the model of {} was never recorded, so a wrong one cannot be noticed; `kvtrie "
                    "label` records it",
                    owner));
  }
  if (stored.session.info.origin == Origin::kShifted) {
    context.warn(fmt::format(
        "the cells of {} are out of order, so its context may have been shifted", owner));
  }
  if (stored.state.is_quantised() && recorded.rotation == Rotation::kUnknown &&
      cache_.rotation == Rotation::kUnknown) {
    context.warn(
        fmt::format("the rotation of {} was never recorded; give --rotation off if it is from "
                    "before llama.cpp build 8619",
                    owner));
  }
  if (stored.state.has_draft)
    context.note(fmt::format("{} also holds a draft model's state, which is not used", owner));
  return stored;
}

void EngineRun::load_engine(Context& context) {
  if (conversation_) return;
  model_.require_gguf();
  engine_options_.model = model_.model().value_or("");
  engine_options_.adapters = model_.adapters();
  engine_options_.rope = model_.rope();
  engine_options_.threads = static_cast<int>(context.runtime().pool.threads());
  engine_ = kvtrie::load_engine(engine_options_);
  // A table of learnt positions, as GPT-2 has, cannot be read past its end.
  if (context_tokens() > engine_->trained_tokens() && !engine_->extends_positions()) {
    fail(ErrorKind::kUnsupported, "{} has only {} positions; give a smaller --ctx-size",
         engine_options_.model, engine_->trained_tokens());
  }
  conversation_ = std::make_unique<Conversation>(*engine_, engine_options_, cache_);
}

void EngineRun::check_length(size_t tokens, std::string_view what) const {
  if (tokens == 0) fail(ErrorKind::kInvalidArgument, "{} has no tokens; give some text", what);
  if (tokens > context_tokens()) {
    fail(ErrorKind::kUnsupported,
         "{} has {} tokens, and the context only {}; shorten it, or raise --ctx-size", what, tokens,
         context_tokens());
  }
}

uint32_t EngineRun::usable(const StoredState& stored, std::span<const Token> prompt,
                           size_t most) const {
  return stored.usable(common_length(prompt.first(std::min(most, prompt.size())), stored.tokens),
                       engine_->window());
}

std::optional<StoredState> EngineRun::search(Archive& archive, const ModelIdentity& identity,
                                             Trust trust, std::span<const Token> prompt,
                                             size_t most, Context& context) {
  SessionReader reader(archive, context.runtime());
  const auto judge = [&](const Session& session, uint32_t) -> uint32_t {
    if (session.info.origin > trust.origin || (session.info.is_lossy() && !trust.lossy)) {
      passed_over_lossy_ = passed_over_lossy_ || session.info.has_lossy_past();
      return 0;
    }
    try {
      const StoredState stored = StoredState::read(reader, session);
      if (!identity.is_known()) model_.check_fit(stored.state, {});
      const uint32_t tokens = cache_.admits(stored) ? usable(stored, prompt, most) : 0;
      if (tokens != 0) reader.verify_quickly(session, tokens);
      return tokens;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
      if (error.kind() == ErrorKind::kCorrupt)
        context.warn(fmt::format("'{}' is passed over: {}", session.info.name, error.what()));
      return 0;
    }
  };
  std::optional<PrefixMatch> match =
      TokenIndex(archive, reader).longest_prefix(identity, prompt.first(most), judge);
  if (!match) return std::nullopt;
  return StoredState::read(reader, std::move(match->session));
}

std::optional<StoredState> EngineRun::find_prefix(Archive& archive, std::span<const Token> prompt,
                                                  size_t most, Context& context) {
  const auto supplied = [&](const std::optional<StoredState>& stored) {
    return stored ? usable(*stored, prompt, most) : 0;
  };
  const Origin origin =
      trust_.value_or(store_.coding.is_lossy() ? Origin::kContinued : Origin::kImported);
  const bool takes_lossy = origin >= Origin::kContinued;
  std::optional<StoredState> best =
      search(archive, identity(),
             {.origin = origin, .lossy = takes_lossy || !stores_ || store_.coding.is_lossy()},
             prompt, most, context);
  if (supplied(best) == most) return best;
  if (const auto lossy =
          !passed_over_lossy_ || takes_lossy
              ? std::nullopt
              : search(archive, identity(), {.origin = Origin::kContinued, .lossy = true}, prompt,
                       most, context);
      supplied(lossy) > supplied(best) && lossy->session.info.has_lossy_past()) {
    context.note(fmt::format(
        "'{}' has {} of this prompt, but they come from lossy rows; --trust lossy lets it be used",
        lossy->session.info.name, counted(supplied(lossy), "token")));
  }
  std::optional<StoredState> doubtful = search(
      archive, ModelIdentity(), {.origin = Origin::kShifted, .lossy = true}, prompt, most, context);
  if (!doubtful || supplied(doubtful) <= supplied(best)) return best;
  const std::string finding =
      fmt::format("'{}' has {} of this prompt, but its model was never recorded",
                  doubtful->session.info.name, counted(supplied(doubtful), "token"));
  if (origin != Origin::kShifted) {
    context.note(finding + "; `kvtrie label` or --trust any lets it be used");
    return best;
  }
  context.warn(finding);
  return doubtful;
}

Prefill EngineRun::prefill(Archive* archive, const std::optional<StoredState>& stored,
                           std::span<const Token> prompt, size_t most, uint32_t extra,
                           Context& context) {
  Prefill result;
  result.restored_tokens = stored ? usable(*stored, prompt, most) : 0;
  result.prefilled_tokens = static_cast<uint32_t>(prompt.size()) - result.restored_tokens;
  conversation_->start(static_cast<uint32_t>(prompt.size()) + extra, stored ? &*stored : nullptr);
  if (stores_ && !no_surprisal_ && traits(store_.coding.codec()).keeps_rows)
    conversation_->record_surprisals();
  if (stored && result.restored_tokens != 0) {
    result.restored_from = stored->session.info.name;
    SessionReader reader(*archive, context.runtime());
    context.progress().begin("restoring", stored->session.info.source_bytes);
    result.restore_seconds =
        seconds_for([&] { conversation_->restore(reader, *stored, result.restored_tokens); });
  }
  result.prefill_seconds =
      seconds_for([&] { append(prompt.subspan(result.restored_tokens), "prefilling", context); });
  return result;
}

void EngineRun::append(std::span<const Token> tokens, const char* label, Context& context) {
  context.progress().begin(label, tokens.size(), WorkUnit::kTokens);
  conversation_->append(
      tokens, [&](size_t count) { context.progress().advance(count, WorkUnit::kTokens); });
  context.progress().end();
}

void EngineRun::compute(const StoredState& stored, bool with_surprisals, Context& context) {
  load_engine(context);
  check_length(stored.tokens.size(), "'" + stored.session.info.name + "'");
  conversation_->start(static_cast<uint32_t>(stored.tokens.size()), &stored);
  if (with_surprisals) conversation_->record_surprisals();
  append(stored.tokens, "computing", context);
}

PackResult EngineRun::store(const std::string& path, const std::string& name, uint64_t& bytes_added,
                            Context& context) {
  // Measuring restores other states, so it needs a copy of this one.
  const bool measures = store_.coding.has_bound();
  const ByteView saved = conversation_->save();
  const Bytes copy = measures ? Bytes(saved.begin(), saved.end()) : Bytes();
  const MemorySource file(measures ? ByteView(copy) : saved);
  Import import = import_file(file);
  if (!import.warning.empty()) context.warn(fmt::format("the engine's state {}", import.warning));
  SessionInfo& info = import.info;
  info.name = name;
  info.origin = conversation_->origin();
  info.modified_ns = now_ns();
  info.stored_s = now_s();
  info.labels = store_.labels;
  if (info.identity.rotation == Rotation::kUnknown && import.llama &&
      import.llama->is_quantised()) {
    info.identity.rotation = conversation_->rotation();
  }
  model_.apply_to(info.identity);
  store_.coding.check_fit(info.identity, import.layout, "'" + name + "'");
  const Surprisals surprisals = conversation_->surprisals();
  engine_->rest();
  PackJob job{.count = 1, .total_bytes = file.size(), .pack = [&](size_t, SessionWriter& writer) {
                return import.pack(file, writer, store_.replace, surprisals);
              }};
  if (measures) job.open = [&](size_t) { return std::make_unique<MemorySource>(copy); };
  std::vector<PackResult> results;
  bytes_added += commit_measured(*this, context.write(path, true), job, results, context);
  context.close();
  return results.front();
}

}  // namespace kvtrie
