#include "tools/cli/flags/model_flags.h"
#include "tools/cli/terminal/json.h"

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
    model_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const std::string output = output_.value_or("");
    if (output.empty())
      fail(ErrorKind::kInvalidArgument, "repair needs -o OUT, the archive to write");
    model_.load(context);
    const CopyReport report = context.open(operands[0]).repair(output, force_);
    Json saved = Json::array();
    for (const SessionInfo& info : report.sessions) saved.push_back(info.name);
    Json lost = Json::array();
    for (const DamagedSession& damaged : report.lost) lost.push_back(damaged.name);
    if (context.wants_json())
      context.print_json(
          {{"saved", saved}, {"damaged", lost}, {"archive_bytes", report.archive_bytes}});
    context.report(fmt::format("Saved {} in {} ({}); {} lost", counted(saved.size(), "session"),
                               output, human_size(report.archive_bytes), lost.size()));
  }

 private:
  std::optional<std::string> output_;
  bool force_ = false;
  ModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_repair() { return std::make_unique<Repair>(); }

}  // namespace kvtrie
