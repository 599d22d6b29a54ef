#include "tools/cli/stand_in.h"

#include <cstdlib>

#include "format/os/child_process.h"
#include "format/os/file_names.h"
#include "format/os/this_process.h"
#include "tools/cli/flags/server_flags.h"

namespace kvtrie {
namespace {

constexpr std::string_view kServerName = "llama-server";

// These flags of `serve` can be set by variables: KVTRIE_MAX_SIZE stands for --max-size.
constexpr auto kValueFlags = std::to_array<std::string_view>(
    {"max-size", "when-full", "codec", "quality", "max-kl", "level", "profile", "train-after",
     "save-idle", "trust", "slot-dir", "isolate", "threads", "meta"});
constexpr auto kSwitches = std::to_array<std::string_view>({"dashboard", "quiet"});

// With any of these, the server prints something and ends.
constexpr auto kQuestions =
    std::to_array<std::string_view>({"-h", "--help", "--usage", "--version", "--license",
                                     "--list-devices", "-cl", "--cache-list", "--completion-bash"});

// An empty variable counts as unset.
std::string setting(std::string_view name) {
  std::string variable = "KVTRIE_";
  for (const char c : name) variable += c == '-' ? '_' : static_cast<char>(std::toupper(c));
  const char* const value = std::getenv(variable.c_str());
  return value != nullptr ? value : "";
}

std::string find_real_server(const std::string& program) {
  if (const std::string given = setting("server"); !given.empty()) {
    std::string path = find_other_program(given);
    if (path.empty())
      fail(ErrorKind::kIo, "KVTRIE_SERVER is {}, which is no program, or is kvtrie itself", given);
    return path;
  }
  const std::string own = own_name(program);
  for (const std::string& name : {own + ".real", std::string(kServerName)}) {
    if (std::string path = find_other_program(name); !path.empty()) return path;
  }
  fail(ErrorKind::kIo,
       "the real llama-server is neither at {}.real{} nor on the PATH; set KVTRIE_SERVER to it",
       own, kProgramSuffix);
}

std::vector<std::string> serve_arguments(const std::string& archive) {
  std::vector<std::string> words{"serve", "--stand-in"};
  for (const std::string_view flag : kValueFlags) {
    if (const std::string value = setting(flag); !value.empty())
      words.insert(words.end(), {fmt::format("--{}", flag), value});
  }
  for (const std::string_view flag : kSwitches) {
    const std::string value = setting(flag);
    if (value == "1" || value == "true") words.push_back(fmt::format("--{}", flag));
  }
  words.insert(words.end(), {"--", archive});
  return words;
}

}  // namespace

bool is_named_as_server(const std::string& program) {
  return std::filesystem::path(program).filename().string().starts_with(kServerName);
}

int run_stand_in(const std::string& program, const std::vector<std::string>& arguments,
                 const Environment& environment) try {
  std::vector<std::string> command{find_real_server(program)};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const std::string archive = setting("archive");
  // The real server may be a script that calls llama-server by name, and so comes here again.
  for (const char* const name : {"KVTRIE_ARCHIVE", "KVTRIE_SERVER"}) set_environment(name, "");

  if (std::ranges::find_first_of(arguments, kQuestions) != arguments.end())
    replace_process(command);
  const std::optional<std::string> obstacle =
      archive.empty() ? "KVTRIE_ARCHIVE is not set" : ServerFlags(arguments).obstacle();
  if (obstacle) {
    Context(environment).warn(fmt::format("nothing is cached, since {}", *obstacle));
    replace_process(command);
  }
  std::vector<std::string> words = serve_arguments(archive);
  words.insert(words.end(), command.begin(), command.end());
  constexpr int kUsageStatus = 2;
  const int status = run_cli(words, environment);
  if (status == kUsageStatus)
    Context(environment)
        .error(
            "kvtrie's own flags come from the environment here, as --max-size does from "
            "KVTRIE_MAX_SIZE");
  return status;
} catch (const Error& error) {
  Context(environment).error(error.what());
  return 1;
}

}  // namespace kvtrie
