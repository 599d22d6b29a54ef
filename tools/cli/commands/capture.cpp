#include "format/session/tokens_only.h"
#include "tools/cli/flags/capture_texts.h"
#include "tools/cli/flags/prompt_flags.h"
#include "tools/cli/report/engine_report.h"
#include "tools/cli/report/pack_report.h"
#include "tools/engine/lossy_check.h"

namespace kvtrie {
namespace {

class Capture final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE --model GGUF --name NAME (--prompt TEXT | --file FILE)", 1, 1, kCaptureDetails,
            "kvtrie capture chats.kvt --model model.gguf --name manual --file manual.txt"};
  }

  void declare(Options& options) override {
    options.text("name", "NAME", name_, "the session's name (default: the file's)");
    options.flag("system", is_system_,
                 "the text is a system prompt; store it as it will begin the chats of clients");
    flags_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    flags_.engine.resolve(context);
    const std::optional<std::string> prompt = flags_.text.read();
    if (!prompt || prompt->empty())
      fail(ErrorKind::kInvalidArgument, "capture needs some text, from --prompt or --file");
    std::vector<CaptureText> texts =
        capture_texts(*prompt, flags_.text.file, name_, flags_.engine.uses_server());
    if (is_system_ && texts.front().chat)
      fail(ErrorKind::kInvalidArgument, "--system takes a plain text, and {} has chats",
           texts.front().file.string());
    texts.front().is_system_prompt = is_system_;
    ModelRunner& runner = flags_.load(context, true);
    const IngestPolicy policy = flags_.ingest_policy();
    Repository& repository = context.open(operands[0]);
    // An archive that cannot be written, or has no profile, is noticed before the long prefill.
    std::shared_ptr<ArchiveWriter> archive = repository.lock(true);
    const bool lacks_bases = policy.coding.is_lossy() &&
                             !policy.coding.has_bases(archive.get(), runner.model().identity());
    archive.reset();
    if (lacks_bases && makes_lossy_rows(runner)) refuse_without_basis(texts.front().name);
    for (CaptureText& text : texts) {
      text.tokenize(runner.engine());
      runner.check_length(text.tokens.size(), "'" + text.name + "'");
      refuse_other_text(repository, text);
    }

    IngestReport all;
    Prefill total;
    for (const CaptureText& text : texts) {
      const Prefill prefill = prefill_text(repository, text);
      total += prefill;
      IngestReport one = runner.store(repository, text.name, policy);
      all.bytes_added += one.bytes_added;
      all.vocabulary_bytes += one.vocabulary_bytes;
      all.sessions.push_back(std::move(one.sessions.front()));
      if (!context.wants_json()) context.note(fmt::format("{}: {}", text.name, describe(prefill)));
      report_session(context, all.sessions.back());
    }
    report_totals(context, all, json_of(total));
    note_codecs(context, policy.coding, all.sessions);
  }

 private:
  // Returns the session of the text's name, if it is this very text from this model.
  std::optional<Session> captured_before(Repository& repository, const CaptureText& text) const {
    Archive& archive = repository.read();
    const std::optional<SessionEntry> entry = archive.find_session(text.name);
    if (!entry) return std::nullopt;
    Session session = archive.read_session(*entry);
    if (!session.info.identity.is_same_model(flags_.engine.model().identity())) return std::nullopt;
    const bool is_same =
        session.info.is_tokens_only()
            ? session.info.digest == tokens_digest(text.tokens)
            : SessionReader(archive, repository.runtime()).read_tokens(session) == text.tokens;
    return is_same ? std::optional(std::move(session)) : std::nullopt;
  }

  void refuse_other_text(Repository& repository, const CaptureText& text) const {
    if (flags_.store.replace || !repository.exists()) return;
    survives_damage([&] {
      if (!repository.read().find_session(text.name) || captured_before(repository, text)) return;
      fail(ErrorKind::kInvalidArgument, Remedy::kReplaceSession,
           "{} already has a session '{}' of another text or model", repository.path().string(),
           text.name);
    });
  }

  Prefill prefill_text(Repository& repository, const CaptureText& text) {
    ModelRunner& runner = flags_.engine.runner();
    const Prompt prompt{.tokens = text.tokens,
                        .most_restored = text.tokens.size(),
                        .records_surprisals = flags_.records_surprisals()};
    // Another session with the same tokens may have other bytes, so a text's own comes first.
    std::optional<StoredPrefix> prefix;
    survives_damage([&] {
      if (flags_.store.replace || !repository.exists()) return;
      const std::optional<Session> own = captured_before(repository, text);
      if (!own || own->info.is_tokens_only()) return;
      const std::shared_ptr<Archive> archive = repository.snapshot();
      SessionReader(*archive, repository.runtime()).verify_quickly(*own);
      prefix = {.archive = archive, .stored = runner.read_named(*archive, text.name)};
    });
    return runner.prefill(prefix ? prefix : runner.find_prefix(repository, prompt, flags_.trust()),
                          prompt);
  }

  std::optional<std::string> name_;
  bool is_system_ = false;
  PromptFlags flags_;
};

}  // namespace

std::unique_ptr<Command> make_capture() { return std::make_unique<Capture>(); }

}  // namespace kvtrie
