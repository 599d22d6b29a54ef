#pragma once

#include <nlohmann/json_fwd.hpp>

#include "tools/cli/cli.h"
#include "tools/cli/terminal/options.h"
#include "tools/cli/terminal/progress_line.h"
#include "tools/library/repository.h"

namespace kvtrie {

// What all commands share: the common flags, output, threads, and the opening of archives.
class Context {
 public:
  explicit Context(const Environment& environment)
      : environment_(environment), progress_(environment) {}

  void declare(Options& options);
  // After the flags are parsed.
  void start();

  const Environment& environment() const { return environment_; }
  FileSystem& files() const { return environment_.files; }
  Runtime& runtime() { return *runtime_; }
  ProgressToken& progress() { return runtime_->progress; }
  bool wants_json() const { return json_; }
  bool is_quiet() const { return quiet_; }
  bool is_interrupted() const {
    return environment_.interrupted != nullptr && *environment_.interrupted;
  }

  // This is for a command that has not failed itself, but passes on another program's status.
  void set_exit_status(int status) { exit_status_ = status; }
  int exit_status() const { return exit_status_; }

  // What the command was asked for. The caller has made users' text printable.
  void print(std::string_view text);
  void print_json(const nlohmann::ordered_json& object);
  // What the command did; --quiet and --json drop it.
  void report(std::string_view line);
  // These go to stderr, and are made printable. --quiet drops notes.
  void note(std::string_view line);
  void warn(std::string_view line);
  void error(std::string_view line);

  // The library's notes and warnings go to stderr through this.
  Notices notices();

  // The repository lives until the next is opened, or until `close`. It is then that the user hears
  // of damage that was worked around.
  Repository& open(const std::string& path);
  // This opens the repository, and returns its last commit.
  Archive& read(const std::string& path);
  // A command that works on a second archive opens it with these.
  RepositoryOptions repository_options(const std::string& path);
  void close();

  // For the message of an error that does not name it.
  const std::string& archive_path() const { return archive_path_; }

 private:
  const Environment& environment_;
  ProgressLine progress_;
  bool json_ = false;
  bool quiet_ = false;
  int exit_status_ = 0;
  size_t threads_ = 0;
  uint64_t session_limit_bytes_ = kDefaultSessionLimitBytes;
  std::optional<Runtime> runtime_;
  std::optional<Repository> repository_;
  std::shared_ptr<Archive> archive_;
  std::string archive_path_;
};

}  // namespace kvtrie
