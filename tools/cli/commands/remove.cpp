#include "format/session/session_writer.h"
#include "tools/cli/names.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

class Remove final : public Command {
 public:
  Usage usage() const override {
    return {
        "ARCHIVE NAME...", 2, SIZE_MAX,
        "Removes the sessions, all or none. Their bytes stay in the file until `kvtrie compact`.",
        "kvtrie remove chats.kvt monday.bin"};
  }

  void run(Operands operands, Context& context) override {
    ArchiveWriter& archive = context.write(operands[0], false);
    std::vector<std::string> removed;
    archive.transact([&] {
      removed.clear();
      SessionWriter writer(archive, context.runtime());
      for (const SessionEntry& entry : select_sessions(archive, operands.subspan(1), true)) {
        writer.remove(entry.name);
        removed.push_back(entry.name);
      }
    });
    if (context.wants_json()) context.print_json({{"removed", removed}});
    context.report(fmt::format("Removed {}; `kvtrie compact` frees the space",
                               counted(removed.size(), "session")));
  }
};

}  // namespace

std::unique_ptr<Command> make_remove() { return std::make_unique<Remove>(); }

}  // namespace kvtrie
