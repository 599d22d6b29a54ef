#include "tools/cli/engine_run.h"
#include "tools/cli/names.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

class Label final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE NAME...", 2, SIZE_MAX,
            "Records which model made the sessions, or sets their labels. --meta KEY= removes a "
            "label.\n"
            "A session that does not fit the model's shape is refused, and then none is changed.",
            "kvtrie label chats.kvt monday.bin --model model.gguf --meta user=ada"};
  }

  void declare(Options& options) override {
    declare_labels(options, labels_);
    options.flag("surprisal", surprisal_,
                 "run --model over the tokens, and record how likely each is, for `inspect`");
    run_.declare_engine(options);
  }

  void run(Operands operands, Context& context) override {
    run_.identify_model(context, surprisal_);
    if (labels_.empty() && model_.identity() == ModelIdentity()) {
      fail(ErrorKind::kInvalidArgument,
           "label needs something to set: --model, --meta, --rotation or --kv-heads");
    }
    ArchiveWriter& archive = context.write(operands[0], false);
    Json sessions;
    archive.transact([&] {
      sessions = Json::array();
      SessionReader reader(archive, context.runtime());
      SessionWriter writer(archive, context.runtime());
      for (const SessionEntry& entry : select_sessions(archive, operands.subspan(1), false)) {
        naming_damage("'" + entry.name + "'", [&] {
          Session session = archive.read_session(entry);
          const bool changed = relabel(session, reader);
          if (surprisal_) measure(session, reader, context);
          if (changed || surprisal_) writer.put(session);
          sessions.push_back(json_of(session.info));
        });
      }
    });
    if (context.wants_json()) context.print_json({{"sessions", sessions}});
    context.report("Labelled " + counted(sessions.size(), "session"));
  }

 private:
  // Whether anything changed.
  bool relabel(Session& session, SessionReader& reader) const {
    const SessionInfo before = session.info;
    const std::optional<LlamaState> state = read_stored_layout(reader, session);
    state ? model_.check_fit(*state, "'" + before.name + "'")
          : model_.check_fit(session.layout, "'" + before.name + "'");
    if (state || before.codec == Codec::kTokens)
      model_.check_tokens(reader.read_tokens(session), "'" + before.name + "'");
    model_.apply_to(session.info.identity);
    if (!before.identity.is_same_model(session.info.identity)) {
      if (before.decodes_with_model()) {
        fail(ErrorKind::kModelMismatch, "'{}' decodes only with {}, so its model cannot be changed",
             before.name, before.identity.describe());
      }
      session.surprisals.clear();
    }
    for (const auto& [key, value] : labels_) {
      if (value.empty()) {
        session.info.labels.erase(key);
      } else {
        session.info.labels[key] = value;
      }
    }
    return session.info != before;
  }

  void measure(Session& session, SessionReader& reader, Context& context) {
    if (!session.info.has_tokens_in_trie()) {
      fail(ErrorKind::kUnsupported, "'{}' is stored at level 9, and is in no trie",
           session.info.name);
    }
    run_.compute(StoredState::read(reader, session), true, context);
    session.surprisals = run_.conversation().surprisals();
  }

  std::map<std::string, std::string> labels_;
  bool surprisal_ = false;
  EngineRun run_;
  const ModelFlags& model_ = run_.model();
};

}  // namespace

std::unique_ptr<Command> make_label() { return std::make_unique<Label>(); }

}  // namespace kvtrie
