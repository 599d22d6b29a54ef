
#include "tools/cli/command.h"
#include "tools/cli/terminal/json.h"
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
            "and labels.",
            "kvtrie list chats.kvt"};
  }

  void run(Operands operands, Context& context) override {
    retry_if_freed([&] { list(operands, context); });
  }

 private:
  static void list(Operands operands, Context& context) {
    Archive& archive = context.read(operands[0]);
    Json sessions = Json::array();
    std::vector<std::vector<std::string>> rows;
    std::vector<std::string> damaged;
    for (const SessionEntry& entry : select_sessions(archive, operands.subspan(1), false)) {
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
};

}  // namespace

std::unique_ptr<Command> make_list() { return std::make_unique<List>(); }

}  // namespace kvtrie
