#include "tools/cli/command.h"
#include "tools/cli/terminal/json.h"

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
    const std::vector<std::string> removed = context.open(operands[0]).remove(operands.subspan(1));
    if (context.wants_json()) context.print_json({{"removed", removed}});
    context.report(fmt::format("Removed {}; `kvtrie compact` frees the space",
                               counted(removed.size(), "session")));
  }
};

}  // namespace

std::unique_ptr<Command> make_remove() { return std::make_unique<Remove>(); }

}  // namespace kvtrie
