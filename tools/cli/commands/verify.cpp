#include "format/session/verify.h"
#include "format/session/session_reader.h"
#include "format/session/token_index.h"
#include "tools/cli/measuring.h"
#include "tools/cli/names.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

class Verify final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [NAME...]", 1, SIZE_MAX,
            "Decodes the sessions and checks each against the hash taken when it was packed. With "
            "no name it\n"
            "checks all of them, and the index. It names exactly the sessions that are damaged.\n"
            "With --model it measures how far each lossy session moves the model's next 256 "
            "predictions from\n"
            "those after the original, or without --against after a fresh prefill.\n"
            "The model codec, and tokens at level 9, need --model unless the check is --quick.",
            "kvtrie verify chats.kvt --against slots/"};
  }

  void declare(Options& options) override {
    options.flag("quick", quick_, "check checksums only, without decoding");
    options.text("against", "PATH", against_,
                 "also compare with the original file, or those in a folder");
    run_.declare_text(
        options, "with --model: the text that truly comes next (default: the model writes some)");
    run_.declare_engine(options);
  }

  void run(Operands operands, Context& context) override {
    if (quick_ && against_)
      fail(ErrorKind::kInvalidArgument, "--against has to decode, so it cannot be --quick");
    if (quick_ && run_.model().model())
      fail(ErrorKind::kInvalidArgument, "--model has to decode, so it cannot be --quick");
    const std::optional<std::string> text = run_.read_prompt();
    run_.identify_model(context, text.has_value());
    Archive& archive = context.read(operands[0]);
    const bool everything = operands.size() == 1;
    if (everything) {
      archive.check_index();
      TokenIndex::check(archive);
    }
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
                 : find_damaged(archive, context.runtime(), sessions,
                                quick_ ? VerifyDepth::kChecksums : VerifyDepth::kContent);
    context.progress().end();

    Json measures = Json::array();
    size_t lossy = 0;
    size_t inexact = 0;
    std::vector<std::string> undecoded;
    for (const SessionEntry& entry : sessions) {
      if (quick_) break;
      if (std::ranges::count(failures, entry.name, &DamagedSession::name) != 0) continue;
      const SessionInfo info = archive.read_info(entry);
      lossy += info.is_lossy() ? 1 : 0;
      inexact += info.is_lossy() || info.is_tokens_only() ? 1 : 0;
      if (lacks_model(context.runtime(), info)) undecoded.push_back(entry.name);
      const bool of_other_model =
          info.identity.is_known() && !info.identity.is_same_model(run_.identity());
      if (!run_.model().model() || !info.has_lossy_past()) continue;
      if (everything && !against_file && of_other_model) {
        context.warn(fmt::format("'{}' is not measured, as {} made it", info.name,
                                 info.identity.describe()));
        continue;
      }
      const fs::path original = !against_      ? fs::path()
                                : against_file ? fs::path(*against_)
                                               : fs::path(*against_) / entry.name;
      measures.push_back(measure(archive, info, original, text, context));
    }
    if (lossy != 0 && !run_.model().model() && against_)
      context.note(
          "lossy sessions are only checked to come from these files; --model measures how close "
          "they are");

    const Health& health = archive.health();
    const bool sound = !health.commits_lost && !health.index_rebuilt;
    std::vector<std::string> names;
    for (const DamagedSession& failure : failures) {
      names.push_back(failure.name);
      if (!context.wants_json())
        context.print(printable(fmt::format("{}: {}", failure.name, failure.cause)) + "\n");
    }
    if (context.wants_json()) {
      context.print_json({{"ok", sound && names.empty() && undecoded.empty()},
                          {"damaged", names},
                          {"without_model", undecoded},
                          {"sessions_checked", sessions.size()},
                          {"fidelity", measures},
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
    if (!undecoded.empty()) {
      context.note(fmt::format("no damage was found, but only the checksums of {} were checked",
                               list_names(undecoded)));
      context.runtime().models.require_model(
          archive.read_info(archive.require_session(undecoded.front())));
    }
    context.report(fmt::format("{}: {} ({}) {}", operands[0], counted(sessions.size(), "session"),
                               human_size(total_bytes),
                               quick_                     ? "with good checksums"
                               : against_ && inexact != 0 ? "made from the originals"
                               : against_                 ? "equal to the originals"
                                                          : "verified"));
  }

 private:
  Json measure(Archive& archive, const SessionInfo& info, const fs::path& original,
               const std::optional<std::string>& text, Context& context) {
    run_.load_engine(context);
    const std::unique_ptr<File> file =
        original.empty() ? nullptr : context.files().open(original, Access::kRead);
    const Fidelity fidelity =
        measure_session(run_, archive, info.name, {.original = file.get(), .text = text}, context);
    if (!context.wants_json())
      context.print(printable(fmt::format("{}: {}; {}", info.name, describe_codec(info),
                                          describe(fidelity))) +
                    "\n");
    Json result{{"name", info.name}, {"reference", file ? "original" : "prefill"}};
    result.update(json_of(fidelity));
    return result;
  }

  static std::vector<DamagedSession> compare(Archive& archive,
                                             const std::vector<SessionEntry>& sessions,
                                             const fs::path& against, bool is_file,
                                             Context& context) {
    SessionReader reader(archive, context.runtime());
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
        const Session session = archive.read_session(entry);
        const bool can_decode = !lacks_model(context.runtime(), session.info);
        if (!can_decode) reader.verify_quickly(session);
        if (!can_decode || reader.equals(session, *original)) continue;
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
  EngineRun run_;
};

}  // namespace

std::unique_ptr<Command> make_verify() { return std::make_unique<Verify>(); }

}  // namespace kvtrie
