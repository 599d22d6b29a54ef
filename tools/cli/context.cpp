#include "tools/cli/context.h"

#include "tools/cli/remedies.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {

void Context::declare(Options& options) {
  options.flag("json", json_, "print one JSON object");
  options.flag("quiet,q", quiet_, "print only results, warnings and errors");
  options.number("threads,t", threads_, size_t{1}, size_t{256},
                 "threads to use (default: one for each core, up to 16)");
  options.value(
      "max-session-size", "SIZE",
      [this](const std::string& word) {
        session_limit_bytes_ = parse_size(word, "--max-session-size");
      },
      "refuse larger sessions (default: 1T)");
}

void Context::start() {
  progress_.set_visible(environment_.err_is_terminal && !quiet_);
  runtime_.emplace(threads_);
  progress().listen({.on_stage = std::bind_front(&ProgressLine::begin, &progress_),
                     .on_advance = std::bind_front(&ProgressLine::advance, &progress_)});
}

void Context::print(std::string_view text) {
  progress_.erase();
  environment_.out(text);
}

void Context::print_json(const Json& object) {
  print(object.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n");
}

void Context::report(std::string_view line) {
  if (!quiet_ && !json_) print(printable(line) + "\n");
}

void Context::note(std::string_view line) {
  if (!quiet_) error(line);
}

void Context::warn(std::string_view line) { error(fmt::format("warning: {}", line)); }

void Context::error(std::string_view line) {
  progress_.erase();
  environment_.err(fmt::format("kvtrie: {}\n", printable(line)));
}

Notices Context::notices() {
  return Notices([this](Severity severity, std::string_view text, Remedy remedy) {
    const std::string line = explain(text, remedy, command_line_remedy);
    severity == Severity::kNote ? note(line) : warn(line);
  });
}

RepositoryOptions Context::repository_options(const std::string& path) {
  const auto on_wait = [this, path] {
    if (environment_.err_is_terminal) note(fmt::format("waiting for another writer of {}", path));
  };
  return {.files = &files(),
          .session_limit_bytes = session_limit_bytes_,
          .notices = notices(),
          .on_wait = on_wait};
}

Repository& Context::open(const std::string& path) {
  close();
  archive_path_ = path;
  return repository_.emplace(path, runtime(), repository_options(path));
}

Archive& Context::read(const std::string& path) {
  archive_ = open(path).snapshot();
  return *archive_;
}

void Context::close() {
  archive_.reset();
  if (repository_) repository_->report_health();
  repository_.reset();
}

}  // namespace kvtrie
