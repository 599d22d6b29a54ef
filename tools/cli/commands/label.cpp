#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/flags/store_flags.h"
#include "tools/cli/terminal/json.h"

namespace kvtrie {
namespace {

class Label final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE NAME...", 2, SIZE_MAX,
            "Records which model made the sessions, or sets their labels or origin. --meta KEY= "
            "removes a label.\n"
            "A session that does not fit the model's shape is refused, and then none is changed.",
            "kvtrie label chats.kvt monday.bin --model model.gguf --meta user=ada"};
  }

  void declare(Options& options) override {
    declare_labels(options, labels_);
    options.choice(
        "origin", {kOriginNames.begin(), kOriginNames.end()},
        [this](size_t i) { origin_ = static_cast<Origin>(i); },
        "how far the rows can be trusted; nothing else makes a session more trusted");
    options.flag("surprisal", surprisal_,
                 "run --model over the tokens, and record how likely each is, for `inspect`");
    engine_.declare_linked(options);
  }

  void run(Operands operands, Context& context) override {
    ModelRunner& runner = engine_.load(context, surprisal_);
    Relabelling change{.model = engine_.model(), .labels = labels_, .origin = origin_};
    if (change.is_empty()) {
      fail(ErrorKind::kInvalidArgument,
           "label needs something to set: --model, --meta, --origin, --rotation or --kv-heads");
    }
    if (surprisal_) {
      change.measure_surprisals = [&](SessionReader& reader, const Session& session) {
        runner.compute(StoredState::read(reader, session), true);
        return runner.conversation().surprisals();
      };
    }
    Json sessions = Json::array();
    for (const SessionInfo& info : context.open(operands[0]).label(operands.subspan(1), change))
      sessions.push_back(json_of(info));
    if (context.wants_json()) context.print_json({{"sessions", sessions}});
    context.report("Labelled " + counted(sessions.size(), "session"));
  }

 private:
  Labels labels_;
  std::optional<Origin> origin_;
  bool surprisal_ = false;
  EngineFlags engine_;
};

}  // namespace

std::unique_ptr<Command> make_label() { return std::make_unique<Label>(); }

}  // namespace kvtrie
