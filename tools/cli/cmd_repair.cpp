#include <set>

#include "format/verify.h"
#include "tools/cli/json.h"
#include "tools/cli/names.h"
#include "tools/cli/new_archive.h"
#include "tools/cli/text.h"

namespace kvtrie {
namespace {

class Repair final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE -o OUT", 1, 1,
            "Writes a new archive, with a new index, of every session that still decodes, and "
            "names those\n"
            "that do not. ARCHIVE is only read. The status is 0 once OUT is written, whatever was "
            "lost.",
            "kvtrie repair chats.kvt -o saved.kvt"};
  }

  void declare(Options& options) override {
    options.text("output,o", "OUT", output_, "the new archive");
    options.flag("force,f", force_, "overwrite it");
  }

  void run(Operands operands, Context& context) override {
    const std::string output = output_.value_or("");
    if (output.empty())
      fail(ErrorKind::kInvalidArgument, "repair needs -o OUT, the archive to write");
    Archive& archive = context.read(operands[0]);
    check_output(context, archive, output, force_);
    archive.check_index();
    if (archive.accept_doubtful_sessions()) {
      context.warn(
          "a record of a removal or a replacement is lost, so an older session may have come back");
    }
    std::vector<SessionEntry> sessions = archive.sessions();
    context.progress().begin("verifying", source_bytes_of(archive, sessions));
    std::set<std::string> lost;
    for (const DamagedSession& damaged :
         find_damaged(archive, context.workers(), sessions, VerifyDepth::kContent)) {
      lost.insert(damaged.name);
      context.warn(fmt::format("'{}' is lost: {}", damaged.name, damaged.cause));
    }
    std::erase_if(sessions, [&](const SessionEntry& entry) { return lost.contains(entry.name); });
    const uint64_t size = write_archive(archive, sessions, output, force_, context);
    Json saved = Json::array();
    for (const SessionEntry& entry : sessions) saved.push_back(entry.name);
    if (context.wants_json())
      context.print_json({{"saved", saved}, {"damaged", lost}, {"archive_bytes", size}});
    context.report(fmt::format("Saved {} in {} ({}); {} lost", counted(sessions.size(), "session"),
                               output, human_size(size), lost.size()));
  }

 private:
  std::optional<std::string> output_;
  bool force_ = false;
};

}  // namespace

std::unique_ptr<Command> make_repair() { return std::make_unique<Repair>(); }

}  // namespace kvtrie
