#include "format/session_reader.h"
#include "format/verify.h"
#include "tools/cli/json.h"
#include "tools/cli/names.h"
#include "tools/cli/text.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

class Verify final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [NAME...]", 1, SIZE_MAX,
            "Decodes the sessions and checks each against the hash taken when it was packed. With "
            "no name it\n"
            "checks all of them, and the index. It names exactly the sessions that are damaged.",
            "kvtrie verify chats.kvt --against slots/"};
  }

  void declare(Options& options) override {
    options.flag("quick", quick_, "check checksums only, without decoding");
    options.text("against", "PATH", against_,
                 "also compare with the original file, or those in a folder");
  }

  void run(Operands operands, Context& context) override {
    if (quick_ && against_)
      fail(ErrorKind::kInvalidArgument, "--against has to decode, so it cannot be --quick");
    Archive& archive = context.read(operands[0]);
    const bool everything = operands.size() == 1;
    if (everything) archive.check_index();
    std::vector<SessionEntry> sessions = select_sessions(archive, operands.subspan(1), false);
    std::error_code ignored;
    const bool against_file = against_ && !fs::is_directory(*against_, ignored);
    if (against_file && sessions.size() != 1) {
      if (!everything)
        fail(ErrorKind::kInvalidArgument, "--against takes a folder when there are several names");
      sessions = {archive.require_session(fs::path(against_.value_or("")).filename().string())};
    }
    const uint64_t total_bytes = source_bytes_of(archive, sessions);
    context.progress().begin("verifying", total_bytes);
    const std::vector<DamagedSession> failures =
        against_ ? compare(archive, sessions, *against_, against_file, context)
                 : find_damaged(archive, context.workers(), sessions,
                                quick_ ? VerifyDepth::kChecksums : VerifyDepth::kContent);
    context.progress().end();

    const Health& health = archive.health();
    const bool sound = !health.commits_lost && !health.index_rebuilt;
    std::vector<std::string> names;
    for (const DamagedSession& failure : failures) {
      names.push_back(failure.name);
      if (!context.wants_json())
        context.print(printable(fmt::format("{}: {}", failure.name, failure.cause)) + "\n");
    }
    if (context.wants_json()) {
      context.print_json({{"ok", sound && names.empty()},
                          {"damaged", names},
                          {"sessions_checked", sessions.size()},
                          {"index_damaged", health.index_rebuilt},
                          {"records_lost", health.commits_lost || health.records_lost}});
    }
    if (!names.empty()) {
      fail(ErrorKind::kCorrupt, "{}: {} of {} {}", operands[0], names.size(),
           counted(sessions.size(), "session"),
           against_ ? "damaged or different; `kvtrie pack --replace` stores the files"
                    : "damaged; pack the originals again to heal them, or run `kvtrie repair`");
    }
    if (!sound)
      fail(ErrorKind::kCorrupt,
           "{} is damaged, though the sessions found are whole; run `kvtrie repair`", operands[0]);
    context.report(fmt::format("{}: {} ({}) {}", operands[0], counted(sessions.size(), "session"),
                               human_size(total_bytes),
                               quick_     ? "with good checksums"
                               : against_ ? "equal to the originals"
                                          : "verified"));
  }

 private:
  static std::vector<DamagedSession> compare(Archive& archive,
                                             const std::vector<SessionEntry>& sessions,
                                             const fs::path& against, bool is_file,
                                             Context& context) {
    SessionReader reader(archive, context.workers());
    std::vector<DamagedSession> failures;
    for (const SessionEntry& entry : sessions) {
      const fs::path path = is_file ? against : against / entry.name;
      if (!is_file && (!is_safe_name(entry.name) || !context.files().status(path))) {
        failures.push_back(
            {.name = entry.name, .cause = fmt::format("{} has no such file", against.string())});
        continue;
      }
      const std::unique_ptr<File> original = context.files().open(path, Access::kRead);
      std::string cause = "it differs from " + path.string();
      try {
        if (reader.equals(archive.read_session(entry), *original)) continue;
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kCorrupt) throw;
        cause = error.what();
      }
      failures.push_back({.name = entry.name, .cause = cause});
    }
    return failures;
  }

  bool quick_ = false;
  std::optional<std::string> against_;
};

}  // namespace

std::unique_ptr<Command> make_verify() { return std::make_unique<Verify>(); }

}  // namespace kvtrie
