#include <set>

#include "format/session/verify.h"
#include "tools/cli/names.h"
#include "tools/cli/new_archive.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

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

  void declare(Options& options) override { output_.declare(options); }

  void run(Operands operands, Context& context) override {
    Archive& archive = output_.open_source(operands[0], context);
    archive.check_index();
    if (archive.accept_doubtful_sessions()) {
      context.warn(
          "a record of a removal or a replacement is lost, so an older session may have come back");
    }
    std::vector<SessionEntry> sessions = archive.sessions();
    context.progress().begin("verifying", source_bytes_of(archive, sessions));
    std::set<std::string> lost;
    for (const DamagedSession& damaged :
         find_damaged(archive, context.runtime(), sessions, VerifyDepth::kContent)) {
      lost.insert(damaged.name);
      context.warn(fmt::format("'{}' is lost: {}", damaged.name, damaged.cause));
    }
    std::erase_if(sessions, [&](const SessionEntry& entry) { return lost.contains(entry.name); });
    const uint64_t size = output_.write(archive, sessions, context);
    Json saved = Json::array();
    for (const SessionEntry& entry : sessions) saved.push_back(entry.name);
    if (context.wants_json())
      context.print_json({{"saved", saved}, {"damaged", lost}, {"archive_bytes", size}});
    context.report(fmt::format("Saved {} in {} ({}); {} lost", counted(sessions.size(), "session"),
                               output_.path(), human_size(size), lost.size()));
  }

 private:
  OutputArchive output_;
};

}  // namespace

std::unique_ptr<Command> make_repair() { return std::make_unique<Repair>(); }

}  // namespace kvtrie
