#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/flags/store_flags.h"
#include "tools/cli/report/pack_report.h"
#include "tools/engine/crossing.h"
#include "tools/library/token_meanings.h"

namespace kvtrie {
namespace {

constexpr std::string_view kDetails =
    "This declares that the session's model, in transformers, mlx-lm or another GGUF file, is the\n"
    "same as --model. The session is converted and checked against that model, and the result is\n"
    "stored as a new session, which `resume` and `serve` find as they do any other.";

Json json_of(const RowErrors& errors) { return {{"mean", errors.mean}, {"worst", errors.worst}}; }

class Cross final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE SESSION --model GGUF", 2, 2, kDetails,
            "kvtrie cross chats.kvt manual --model model.gguf --tokenizer tokenizer.json"};
  }

  void declare(Options& options) override {
    options.text("name", "NAME", name_,
                 "the new session's name (default: the old one, and that of the model's file)");
    options.text(
        "tokenizer", "PATH", tokenizer_,
        "the tokenizer.json of the session's model, or its folder; it is needed unless the "
        "archive has that vocabulary");
    options.flag("from-quantised", from_quantised_,
                 "the session's model had quantised weights, so its rows may be further off");
    options.flag("check-tokens", only_checks_tokens_,
                 "only check that the session's tokens mean the same to --tokenizer and --model");
    store_.declare(options);
    engine_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    engine_.resolve(context);
    ModelRunner& runner = engine_.load(context, true);
    const ModelSpec& model = runner.model();
    model.require_gguf();
    const CodingSpec& coding = store_.coding.load(context, model);
    Repository& repository = context.open(operands[0]);
    if (only_checks_tokens_) return check_tokens(repository, operands[1], context);

    const std::string stem =
        std::filesystem::path(model.settings().path.value_or("")).stem().string();
    const CrossingRequest request{.source = operands[1],
                                  .name = name_.value_or(operands[1] + "." + stem),
                                  .tokenizer = tokenizer_,
                                  .has_quantised_weights = from_quantised_};
    const CrossingReport report = cross_session(repository, runner, request, store_.policy(model));
    if (!context.wants_json()) {
      context.note(
          fmt::format("its first rows are {:.1f}% off the model's own, and its last {:.1f}%",
                      100 * report.first_rows.mean, 100 * report.last_rows.mean));
    }
    report_session(context, report.stored.sessions.front());
    report_totals(context, report.stored,
                  {{"reordered_keys", report.reordered_keys},
                   {"first_rows_error", json_of(report.first_rows)},
                   {"last_rows_error", json_of(report.last_rows)},
                   {"rope_angle", report.rope_angle}});
    if (coding.codec().id != Codec::kExact) note_codecs(context, coding, report.stored.sessions);
    if (report.stored.sessions.front().info.origin == Origin::kContinued)
      context.note(fmt::format("'{}' has a lossy past, so a search needs --trust lossy to find it",
                               request.name));
  }

 private:
  void check_tokens(Repository& repository, const std::string& name, Context& context) const {
    if (!tokenizer_) fail(ErrorKind::kInvalidArgument, "--check-tokens needs --tokenizer");
    const StoredSession stored = repository.session(name, ModelSpec());
    const std::vector<Token> tokens =
        SessionReader(*stored.archive, context.runtime()).read_tokens(stored.session);
    const std::string owner = "'" + name + "'";
    if (tokens.empty())
      fail(ErrorKind::kUnsupported, "the tokens of {} were never recorded", owner);
    check_same_meanings(tokens, read_tokenizer(*tokenizer_), engine_.model(), owner);
    const Coarseness weights = coarseness_of_weights(engine_.model().header().value());
    if (context.wants_json()) {
      return context.print_json(
          {{"tokens", tokens.size()}, {"weights", kCoarsenessNames[static_cast<size_t>(weights)]}});
    }
    context.report(fmt::format("The tokens of {} mean the same to both", owner));
  }

  std::optional<std::string> name_;
  std::optional<std::string> tokenizer_;
  bool from_quantised_ = false;
  bool only_checks_tokens_ = false;
  StoreFlags store_;
  EngineFlags engine_;
};

}  // namespace

std::unique_ptr<Command> make_cross() { return std::make_unique<Cross>(); }

}  // namespace kvtrie
