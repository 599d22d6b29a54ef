#include "tools/cli/terminal/completion.h"

#include <fmt/ranges.h>

#include "codec/error.h"

namespace kvtrie {
namespace {

// Where it offers no word, the shell completes file names.
std::string bash_script(std::span<const CompletedCommand> commands) {
  std::string names;
  std::string cases;
  for (const CompletedCommand& command : commands) {
    names += command.name + " ";
    std::string flags;
    for (const Options::Flag& flag : command.flags) {
      flags += fmt::format("--{} ", flag.name);
      if (!flag.words.empty())
        cases += fmt::format("    '{} --{} '*) words='{}' ;;\n", command.name, flag.name,
                             fmt::join(flag.words, " "));
    }
    cases += fmt::format("    '{} '*' -') words='{}' ;;\n", command.name, flags);
  }
  return fmt::format(R"sh(_kvtrie() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  case "${{COMP_WORDS[1]}} ${{COMP_WORDS[COMP_CWORD-1]}} ${{word:0:1}}" in
{}    'completion completion '*) words='bash zsh fish' ;;
  esac
  [ "$COMP_CWORD" -gt 1 ] || words='{}--help --version'
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _kvtrie kvtrie
)sh",
                     cases, names);
}

std::string fish_script(std::span<const CompletedCommand> commands) {
  std::string script;
  for (const CompletedCommand& command : commands) {
    script += fmt::format("complete -c kvtrie -f -n __fish_use_subcommand -a {} -d \"{}\"\n",
                          command.name, command.summary);
    for (const Options::Flag& flag : command.flags) {
      script += fmt::format(
          "complete -c kvtrie -n '__fish_seen_subcommand_from {}' -l {}{}\n", command.name,
          flag.name,
          flag.words.empty() ? "" : fmt::format(" -x -a '{}'", fmt::join(flag.words, " ")));
    }
  }
  return script;
}

}  // namespace

std::string completion_script(std::string_view shell, std::span<const CompletedCommand> commands) {
  if (shell == "bash") return bash_script(commands);
  if (shell == "zsh")
    return "autoload -U +X bashcompinit && bashcompinit\n" + bash_script(commands);
  if (shell == "fish") return fish_script(commands);
  fail(ErrorKind::kInvalidArgument, "completion takes bash, zsh or fish, not '{}'", shell);
}

}  // namespace kvtrie
