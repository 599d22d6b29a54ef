#include "tools/cli/names.h"
#include "tools/cli/new_archive.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

class Copy final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE NAME... -o OUT", 2, SIZE_MAX,
            "Writes a new archive that holds those sessions and nothing of any other. To cut a "
            "block of\n"
            "the model codec, it needs --model.",
            "kvtrie copy chats.kvt monday.bin -o monday.kvt"};
  }

  void declare(Options& options) override { output_.declare(options); }

  void run(Operands operands, Context& context) override {
    Archive& archive = output_.open_source(operands[0], context);
    const std::vector<SessionEntry> sessions = select_sessions(archive, operands.subspan(1), true);
    survives_damage([&] {
      for (const SessionInfo& info : uncut_sessions(archive, sessions, context)) {
        fail(
            ErrorKind::kModelMismatch,
            "'{}' has blocks in common with other sessions, and only {} can cut their tokens away; "
            "give that with --model",
            info.name, info.identity.describe());
      }
    });
    const uint64_t size = output_.write(archive, sessions, context);
    Json listed = Json::array();
    for (const SessionEntry& entry : sessions) listed.push_back(json_of(archive.read_info(entry)));
    if (context.wants_json()) context.print_json({{"sessions", listed}, {"archive_bytes", size}});
    context.report(fmt::format("Copied {} to {} ({})", counted(sessions.size(), "session"),
                               output_.path(), human_size(size)));
  }

 private:
  OutputArchive output_;
};

}  // namespace

std::unique_ptr<Command> make_copy() { return std::make_unique<Copy>(); }

}  // namespace kvtrie
