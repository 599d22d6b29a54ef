#include "tools/cli/flags/selection_flags.h"
#include "tools/cli/terminal/json.h"

namespace kvtrie {
namespace {

class Copy final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [NAME...] (-o OUT | --into OTHER)", 1, SIZE_MAX,
            "Copies those sessions, and nothing of any other. With no names it copies all, which "
            "is the way\n"
            "to back up an archive that is in use. -o writes a new archive. --into adds to "
            "another, or creates\n"
            "it: rows are shared with what is there, and nothing is quantised again. Either all "
            "sessions are\n"
            "copied or none is. To cut a block of the model codec, it needs --model.\n"
            "A conversation's id, --grep, --older-than and --of-model select whole conversations.",
            "kvtrie copy chats.kvt monday.bin --into laptop.kvt"};
  }

  void declare(Options& options) override {
    options.text("output,o", "OUT", output_, "the new archive");
    options.flag("force,f", force_, "overwrite it");
    options.text("into", "OTHER", into_, "the archive to add the sessions to");
    options.flag("replace", replace_,
                 "replace its sessions that have the same name and other bytes");
    selection_.declare(options);
    model_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const std::string target = into_.value_or(output_.value_or(""));
    if (target.empty() || (output_ && into_)) {
      fail(ErrorKind::kInvalidArgument,
           "copy needs either -o OUT, the archive to write, or --into OTHER, the one to add to");
    }
    if (into_ ? force_ : replace_)
      fail(ErrorKind::kInvalidArgument, "--force goes with -o, and --replace with --into");
    model_.load(context);
    Repository& source = context.open(operands[0]);
    const std::vector<std::string> names = select(source, operands.subspan(1), context);
    const CopyReport report =
        into_ ? copy_into(source, names, context) : source.copy_to(names, target, force_);
    Json sessions = Json::array();
    for (const SessionInfo& info : report.sessions) sessions.push_back(json_of(info));
    if (context.wants_json()) {
      context.print_json({{"sessions", sessions},
                          {"archive_bytes", report.archive_bytes},
                          {"bytes_added", report.bytes_added},
                          {"already_there", report.were_present}});
    }
    const std::string count = counted(sessions.size() - report.were_present, "session");
    if (!into_)
      return context.report(
          fmt::format("Copied {} to {} ({})", count, target, human_size(report.archive_bytes)));
    context.report(fmt::format(
        "Copied {} into {}, which added {}{}", count, target, human_size(report.bytes_added),
        report.were_present != 0 ? fmt::format("; it had {} already", report.were_present) : ""));
  }

 private:
  std::vector<std::string> select(Repository& source, Names words, Context& context) const {
    if (!selection_.is_given()) {
      // A session's name stands for it alone, and a word that is no id either is refused later.
      std::vector<std::string> names;
      for (const std::string& word : words) {
        std::vector<std::string> meant;
        if (!source.read().find_session(word))
          meant =
              session_names(source.conversations({.ids = {word}, .skips_missing = true}).selected);
        if (meant.empty()) meant = {word};
        names.insert(names.end(), meant.begin(), meant.end());
      }
      return names;
    }
    std::vector<std::string> names =
        session_names(select_conversations(source, selection_.filter(words, model_), context));
    if (names.empty())
      fail(ErrorKind::kInvalidArgument, "no conversation of {} is selected, so nothing was copied",
           source.path().string());
    return names;
  }

  CopyReport copy_into(Repository& source, Names names, Context& context) const {
    Repository target(*into_, context.runtime(), context.repository_options(*into_));
    CopyReport report = source.copy_into(names, target, replace_);
    target.report_health();
    return report;
  }

  std::optional<std::string> output_;
  std::optional<std::string> into_;
  bool force_ = false;
  bool replace_ = false;
  SelectionFlags selection_;
  ModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_copy() { return std::make_unique<Copy>(); }

}  // namespace kvtrie
