
#include "tools/cli/flags/selection_flags.h"
#include "tools/cli/report/conversation_report.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

std::vector<std::string> row_of(const SessionInfo& info) {
  std::string labels;
  for (const auto& [key, value] : info.labels)
    labels += printable(fmt::format("{}={} ", key, value));
  return {printable(info.name),
          printable(info.format),
          describe_codec(info),
          info.tokens ? counted(*info.tokens, "token") : "-",
          human_size(info.source_bytes),
          info.identity.is_known() ? printable(info.identity.describe()) : "no model recorded",
          labels};
}

class List final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [NAME...]", 1, SIZE_MAX,
            "Prints a line for each session: its name, format, codec, tokens, original size, model "
            "and labels.\n"
            "With --conversations, a line for each of those, the latest first: its id, last use, "
            "turns, tokens,\n"
            "stored bytes, model and title. --grep, --older-than and --of-model select whole "
            "conversations.",
            "kvtrie list chats.kvt --conversations --grep 'tax return'"};
  }

  void declare(Options& options) override {
    options.flag("conversations", by_conversation_, "list conversations, and not their sessions");
    selection_.declare(options);
    model_.declare_reader(options);
  }

  void run(Operands operands, Context& context) override {
    const Names names = operands.subspan(1);
    refuse_if_nothing_stored(operands[0]);
    model_.load(context);
    retry_if_freed([&] {
      Repository& repository = context.open(operands[0]);
      if (!by_conversation_ && !selection_.is_given())
        return list(repository.read(), select_sessions(repository.read(), names, false), context);
      const std::vector<StoredConversation> found =
          select_conversations(repository, selection_.filter(names, model_), context);
      if (found.empty() && !context.wants_json()) context.note("no conversation matches");
      if (!by_conversation_) return list_sessions_of(repository.read(), found, context);
      if (context.wants_json()) return context.print_json({{"conversations", json_of(found)}});
      context.print(conversation_table(found));
    });
  }

 private:
  static void list_sessions_of(Archive& archive, std::span<const StoredConversation> conversations,
                               Context& context) {
    std::vector<SessionEntry> entries;
    for (const std::string& name : session_names(conversations)) {
      if (const std::optional<SessionEntry> entry = archive.find_session(name))
        entries.push_back(*entry);
    }
    list(archive, entries, context);
  }

  static void list(Archive& archive, std::span<const SessionEntry> entries, Context& context) {
    Json sessions = Json::array();
    std::vector<std::vector<std::string>> rows;
    std::vector<std::string> damaged;
    for (const SessionEntry& entry : entries) {
      SessionInfo info;
      if (!survives_damage([&] { info = archive.read_info(entry); })) {
        damaged.push_back(entry.name);
        rows.push_back({printable(entry.name), "damaged"});
      } else if (context.wants_json()) {
        sessions.push_back(json_of(info));
      } else {
        rows.push_back(row_of(info));
      }
    }
    if (context.wants_json()) {
      context.print_json({{"sessions", sessions}, {"damaged", damaged}});
    } else {
      context.print(format_table(rows, {3, 4}));
    }
    if (!damaged.empty())
      fail(ErrorKind::kCorrupt, "the record of {} is damaged", list_names(damaged));
  }

  bool by_conversation_ = false;
  SelectionFlags selection_;
  ModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_list() { return std::make_unique<List>(); }

}  // namespace kvtrie
