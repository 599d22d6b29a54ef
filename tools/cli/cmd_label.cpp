#include "format/session_writer.h"
#include "tools/cli/json.h"
#include "tools/cli/model_flags.h"
#include "tools/cli/names.h"
#include "tools/cli/text.h"
#include "tools/interchange/llama_restore.h"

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
    model_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    model_.load(context);
    if (labels_.empty() && model_.identity() == ModelIdentity()) {
      fail(ErrorKind::kInvalidArgument,
           "label needs something to set: --model, --meta, --rotation or --kv-heads");
    }
    ArchiveWriter& archive = context.write(operands[0], false);
    Json sessions;
    archive.transact([&] {
      sessions = Json::array();
      SessionReader reader(archive, context.workers());
      SessionWriter writer(archive, context.workers());
      for (const SessionEntry& entry : select_sessions(archive, operands.subspan(1), false)) {
        naming_damage("'" + entry.name + "'", [&] {
          Session session = archive.read_session(entry);
          if (relabel(session, reader)) writer.put(session);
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
    if (const std::optional<LlamaState> state = read_stored_layout(reader, session)) {
      model_.check_fit(*state, "'" + before.name + "'");
      model_.check_tokens(reader.read_tokens(session), "'" + before.name + "'");
    }
    model_.apply_to(session.info.identity);
    for (const auto& [key, value] : labels_) {
      if (value.empty()) {
        session.info.labels.erase(key);
      } else {
        session.info.labels[key] = value;
      }
    }
    return session.info != before;
  }

  std::map<std::string, std::string> labels_;
  ModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_label() { return std::make_unique<Label>(); }

}  // namespace kvtrie
