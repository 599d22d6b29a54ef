#pragma once

#include <nlohmann/json_fwd.hpp>

#include "format/container/archive_writer.h"
#include "format/runtime/runtime.h"
#include "tools/cli/cli.h"
#include "tools/cli/terminal/options.h"
#include "tools/cli/terminal/progress_line.h"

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

  // What the command was asked for. The caller has made users' text printable.
  void print(std::string_view text);
  void print_json(const nlohmann::ordered_json& object);
  // What the command did; --quiet and --json drop it.
  void report(std::string_view line);
  // These go to stderr, and are made printable. --quiet drops notes.
  void note(std::string_view line);
  void warn(std::string_view line);
  void error(std::string_view line);

  // The archive lives as long as the context, or until `close`. It is then that the user hears of
  // trouble that was worked around.
  Archive& read(const std::string& path);
  ArchiveWriter& write(const std::string& path, bool create);
  std::unique_ptr<ArchiveWriter> draft(const std::string& path);
  void close();

  // For the message of an error that does not name it.
  const std::string& archive_path() const { return archive_path_; }

 private:
  const Environment& environment_;
  ProgressLine progress_;
  bool json_ = false;
  bool quiet_ = false;
  size_t threads_ = 0;
  uint64_t session_limit_bytes_ = kDefaultSessionLimitBytes;
  std::optional<Runtime> runtime_;
  std::unique_ptr<Archive> archive_;
  std::string archive_path_;
};

}  // namespace kvtrie
