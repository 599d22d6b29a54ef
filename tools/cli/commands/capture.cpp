#include <algorithm>

#include "format/session/tokens_only.h"
#include "tools/cli/engine_run.h"
#include "tools/cli/flags/capture_texts.h"
#include "tools/cli/names.h"
#include "tools/cli/report/pack_report.h"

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
    run_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const std::string& path = operands[0];
    const std::optional<std::string> prompt = run_.read_prompt();
    if (!prompt || prompt->empty())
      fail(ErrorKind::kInvalidArgument, "capture needs some text, from --prompt or --file");
    std::vector<CaptureText> texts = capture_texts(*prompt, run_.file(), name_);
    run_.identify_model(context);
    run_.set_stores(true);
    context.write(path,
                  true);  // so that an archive that cannot be written is noticed before the prefill
    context.close();
    if (const CodingFlags& coding = run_.store_flags().coding; coding.is_lossy()) {
      coding.check_bases(context.files().status(path) ? &context.read(path) : nullptr,
                         run_.identity(), texts.front().name);
      context.close();
    }
    run_.load_engine(context);
    for (CaptureText& text : texts) {
      text.tokenize(run_.engine());
      run_.check_length(text.tokens.size(), "'" + text.name + "'");
    }
    if (context.files().status(path)) refuse_other_texts(context.read(path), texts, context);

    std::vector<PackResult> results;
    uint64_t bytes_added = 0;
    Prefill total;
    for (const CaptureText& text : texts) {
      Archive* const archive = context.files().status(path) ? &context.read(path) : nullptr;
      const Prefill prefill = run_.prefill(
          archive, archive != nullptr ? best_start(*archive, text, context) : std::nullopt,
          text.tokens, text.tokens.size(), 0, context);
      total += prefill;
      results.push_back(run_.store(path, text.name, bytes_added, context));
      if (!context.wants_json()) context.note(fmt::format("{}: {}", text.name, prefill.describe()));
      report_session(context, results.back());
    }
    report_totals(context, results, bytes_added, total.json());
    note_codecs(context, run_.store_flags().coding, results);
  }

 private:
  // The session of this name, if it is this very text from this model.
  std::optional<Session> captured_before(Archive& archive, const CaptureText& text,
                                         Context& context) const {
    std::optional<Session> same;
    const std::optional<SessionEntry> entry = archive.find_session(text.name);
    if (!entry) return same;
    Session session = archive.read_session(*entry);
    if (session.info.identity.is_same_model(run_.identity()) &&
        (session.info.is_tokens_only()
             ? session.info.digest == tokens_digest(text.tokens)
             : SessionReader(archive, context.runtime()).read_tokens(session) == text.tokens)) {
      same = std::move(session);
    }
    return same;
  }

  void refuse_other_texts(Archive& archive, const std::vector<CaptureText>& texts,
                          Context& context) const {
    for (const CaptureText& text : texts) {
      survives_damage([&] {
        if (run_.replaces() || !archive.find_session(text.name) ||
            captured_before(archive, text, context))
          return;
        fail(ErrorKind::kInvalidArgument,
             "{} already has a session '{}' of another text or model; give --replace, or another "
             "--name",
             archive.path().string(), text.name);
      });
    }
  }

  // Another session with the same tokens may have other bytes, so a text's own comes first.
  std::optional<StoredState> best_start(Archive& archive, const CaptureText& text,
                                        Context& context) {
    std::optional<StoredState> own;
    survives_damage([&] {
      if (std::optional<Session> session =
              run_.replaces() ? std::nullopt : captured_before(archive, text, context);
          session && !session->info.is_tokens_only()) {
        SessionReader reader(archive, context.runtime());
        reader.verify_quickly(*session);
        own = run_.read_named(archive, text.name, context);
      }
    });
    return own ? own : run_.find_prefix(archive, text.tokens, text.tokens.size(), context);
  }

  std::optional<std::string> name_;
  EngineRun run_;
};

}  // namespace

std::unique_ptr<Command> make_capture() { return std::make_unique<Capture>(); }

}  // namespace kvtrie
