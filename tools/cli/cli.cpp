#include "tools/cli/cli.h"

#include <algorithm>
#include <array>

#include "tools/cli/command.h"
#include "tools/cli/remedies.h"
#include "tools/cli/terminal/completion.h"
#include "tools/cli/terminal/json.h"

namespace kvtrie {
namespace {

struct CommandEntry {
  std::string_view name;
  std::string_view summary;
  std::unique_ptr<Command> (*make)();
  std::string_view common_flags;  // `--help` lists these first.
};

std::unique_ptr<Command> make_completion();

constexpr std::array<CommandEntry, 19> kCommands{{
    {"pack", "Add cache files to an archive", make_pack,
     "model name codec quality profile replace remove-source"},
    {"unpack", "Get the files back, byte for byte", make_unpack, "output force prefix"},
    {"list", "List the sessions, or the conversations", make_list, "conversations grep json"},
    {"show", "Print the text of a conversation or a session", make_show},
    {"label", "Record a session's model, or label it", make_label, "model meta"},
    {"inspect", "Draw an archive's trie, or show a cache file's layout", make_inspect, "html all"},
    {"verify", "Check that sessions decode to what was packed", make_verify, "quick against model"},
    {"capture", "Prefill a text with a model, and store its cache", make_capture,
     "model prompt file system name server"},
    {"resume", "Restore a cache, and generate from it", make_resume,
     "model prompt chat n-predict temp save server"},
    {"cross", "Convert another engine's session for a GGUF model", make_cross,
     "model name tokenizer server"},
    {"serve", "Save and restore a llama-server's slots as clients use it", make_serve,
     "max-size codec quality dashboard upstream model port"},
    {"stats", "Tell what serving has saved, and why prompts have missed", make_stats},
    {"train", "Fit a profile, which makes a model's caches smaller", make_train,
     "output model codec server force"},
    {"remove", "Remove sessions", make_remove},
    {"forget", "Remove whole conversations, and erase their bytes", make_forget,
     "grep older-than dry-run"},
    {"copy", "Copy sessions to a new archive, or into another", make_copy, "output into grep"},
    {"compact", "Give back the space of removed sessions, evict to a size, or recode", make_compact,
     "max-size pin dry-run codec profile"},
    {"repair", "Save all that a damaged archive still holds", make_repair, "output force"},
    {"completion", "Print a script that completes these commands in a shell", make_completion},
}};

class Completion final : public Command {
 public:
  Usage usage() const override {
    return {"bash|zsh|fish", 1, 1, "Load it from the shell's start-up file.",
            "kvtrie completion bash >> ~/.bashrc"};
  }

  void run(Operands operands, Context& context) override {
    std::vector<CompletedCommand> commands;
    for (const CommandEntry& entry : kCommands) {
      Options options;
      entry.make()->declare(options);
      context.declare(options);
      commands.push_back({.name = std::string(entry.name),
                          .summary = std::string(entry.summary),
                          .flags = options.flags()});
      commands.back().flags.push_back({.name = "help"});
    }
    context.print(completion_script(operands[0], commands));
  }
};

std::unique_ptr<Command> make_completion() { return std::make_unique<Completion>(); }

constexpr std::string_view kExitStatuses =
    "Exit status: 0 ok, 1 I/O, 2 usage, 3 corrupt or different, 4 unsupported or past a limit,\n"
    "5 wrong model.\n";

int exit_status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kIo:
      return 1;
    case ErrorKind::kInvalidArgument:
      return 2;
    case ErrorKind::kCorrupt:
      return 3;
    case ErrorKind::kUnsupported:
      return 4;
    case ErrorKind::kModelMismatch:
      return 5;
    case ErrorKind::kInterrupted:
      return 130;
  }
  return 1;
}

std::string overview() {
  std::string text =
      "kvtrie keeps saved KV caches in one archive: shared, compressed and checked.\n\n"
      "Usage: kvtrie COMMAND [ARGUMENTS]\n\n";
  for (const CommandEntry& entry : kCommands)
    text += fmt::format("  {:12}{}\n", entry.name, entry.summary);
  return text + fmt::format(
                    "\nExamples:\n  kvtrie serve chats.kvt -- llama-server -m model.gguf\n"
                    "  kvtrie pack chats.kvt slots/ --model model.gguf\n\n"
                    "`kvtrie COMMAND --help` tells more.\n{}",
                    kExitStatuses);
}

void print_version(Context& context, bool as_json) {
  const std::string& target = default_kernels().target;
  if (as_json)
    return context.print_json(
        {{"version", KVTRIE_VERSION}, {"format_version", kFormatVersion}, {"simd", target}});
  context.print(fmt::format("kvtrie {} (format {}, {})\n", KVTRIE_VERSION, kFormatVersion, target));
}

void run_command(const CommandEntry& entry, const std::vector<std::string>& arguments,
                 Context& context) {
  const std::unique_ptr<Command> command = entry.make();
  Options options;
  command->declare(options);
  context.declare(options);
  bool help = false;
  bool version = false;
  options.flag("version", version, "print the version");
  options.flag("help,h", help, "print this text");
  const std::vector<std::string> operands = options.parse(arguments);
  const Usage usage = command->usage();
  if (help) {
    return context.print(fmt::format("{}.\n\nUsage: kvtrie {} {}\n\n{}\n\n{}\nExample:\n  {}\n\n{}",
                                     entry.summary, entry.name, usage.operands, usage.details,
                                     options.help(entry.common_flags), usage.example,
                                     kExitStatuses));
  }
  if (version) return print_version(context, context.wants_json());
  if (operands.size() < usage.least_operands || operands.size() > usage.most_operands) {
    const bool lacks_server =
        operands.size() > usage.most_operands && std::ranges::count(arguments, "--") != 0 &&
        std::ranges::count(options.flags(), "server", &Options::Flag::name) != 0;
    fail(ErrorKind::kInvalidArgument, "usage: kvtrie {} {}; {}", entry.name, usage.operands,
         lacks_server ? "a server's flags after -- need --server PATH" : "--help tells more");
  }
  context.start();
  command->run(operands, context);
}

void dispatch(std::vector<std::string> arguments, Context& context) {
  // Common flags may come before the command.
  auto word = arguments.begin();
  while (word != arguments.end() && word->starts_with('-')) {
    const bool takes_value = *word == "--threads" || *word == "-t" || *word == "--max-session-size";
    word += takes_value && word + 1 != arguments.end() ? 2 : 1;
  }
  if (word != arguments.end() && *word == "help") {
    *word = "--help";
    ++word;
  }
  const auto has = [&](std::string_view flag) { return std::ranges::count(arguments, flag) != 0; };
  if (word == arguments.end()) {
    if (has("--help") || has("-h")) return context.print(overview());
    if (has("--version")) return print_version(context, has("--json"));
    fail(ErrorKind::kInvalidArgument,
         "usage: kvtrie COMMAND [ARGUMENTS]; `kvtrie --help` lists the commands");
  }
  const auto* const entry = std::ranges::find(kCommands, *word, &CommandEntry::name);
  if (entry == kCommands.end())
    fail(ErrorKind::kInvalidArgument, "there is no command '{}'; `kvtrie --help` lists them",
         *word);
  arguments.erase(word);
  run_command(*entry, arguments, context);
}

}  // namespace

int run_cli(const std::vector<std::string>& arguments, const Environment& environment) {
  Context context(environment);
  ErrorKind kind = ErrorKind::kIo;
  std::string message;
  try {
    dispatch(arguments, context);
    context.close();
    return context.exit_status();
  } catch (const Error& error) {
    kind = error.kind();
    message = explain(error, command_line_remedy);
    // Damage is found deep down, where no file has a name.
    const std::string& path = context.archive_path();
    if (kind == ErrorKind::kCorrupt && !path.empty() && message.find(path) == std::string::npos) {
      const bool advises = message.find("; ") != std::string::npos;
      message = fmt::format("{}: {}{}", path, message,
                            advises ? "" : "; `kvtrie verify` lists all damage");
    }
  } catch (const std::bad_alloc&) {
    message = "out of memory; try fewer --threads";
  } catch (const std::exception& error) {
    message = error.what();
  }
  context.close();
  context.error(message);
  return exit_status_of(kind);
}

}  // namespace kvtrie
