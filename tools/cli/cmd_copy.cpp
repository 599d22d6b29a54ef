#include "tools/cli/json.h"
#include "tools/cli/names.h"
#include "tools/cli/new_archive.h"
#include "tools/cli/text.h"

namespace kvtrie {
namespace {

class Copy final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE NAME... -o OUT", 2, SIZE_MAX,
            "Writes a new archive that holds those sessions and nothing of any other.",
            "kvtrie copy chats.kvt monday.bin -o monday.kvt"};
  }

  void declare(Options& options) override {
    options.text("output,o", "OUT", output_, "the new archive");
    options.flag("force,f", force_, "overwrite it");
  }

  void run(Operands operands, Context& context) override {
    const std::string output = output_.value_or("");
    if (output.empty())
      fail(ErrorKind::kInvalidArgument, "copy needs -o OUT, the archive to write");
    Archive& archive = context.read(operands[0]);
    check_output(context, archive, output, force_);
    const std::vector<SessionEntry> sessions = select_sessions(archive, operands.subspan(1), true);
    const uint64_t size = write_archive(archive, sessions, output, force_, context);
    Json listed = Json::array();
    for (const SessionEntry& entry : sessions) listed.push_back(json_of(archive.read_info(entry)));
    if (context.wants_json()) context.print_json({{"sessions", listed}, {"archive_bytes", size}});
    context.report(fmt::format("Copied {} to {} ({})", counted(sessions.size(), "session"), output,
                               human_size(size)));
  }

 private:
  std::optional<std::string> output_;
  bool force_ = false;
};

}  // namespace

std::unique_ptr<Command> make_copy() { return std::make_unique<Copy>(); }

}  // namespace kvtrie
