#include "tools/cli/context.h"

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

Archive& Context::read(const std::string& path) {
  close();
  archive_path_ = path;
  archive_ = std::make_unique<Archive>(path, files());
  archive_->set_session_limit(session_limit_bytes_);
  return *archive_;
}

ArchiveWriter& Context::write(const std::string& path, bool create) {
  close();
  archive_path_ = path;
  const auto on_wait = [&] {
    if (environment_.err_is_terminal) note(fmt::format("waiting for another writer of {}", path));
  };
  std::unique_ptr<ArchiveWriter> writer =
      ArchiveWriter::open(path, {.create = create, .on_wait = on_wait}, files());
  writer->set_session_limit(session_limit_bytes_);
  ArchiveWriter& result = *writer;
  archive_ = std::move(writer);
  return result;
}

std::unique_ptr<ArchiveWriter> Context::draft(const std::string& path) {
  std::unique_ptr<ArchiveWriter> writer = ArchiveWriter::draft(path, files());
  writer->set_session_limit(session_limit_bytes_);
  return writer;
}

void Context::close() {
  if (!archive_) return;
  const Health health = archive_->health();
  archive_.reset();
  if (health.commits_lost) {
    warn(fmt::format(
        "{} is cut short or has lost its header, and was read as of its last whole commit; "
        "`kvtrie repair` saves that",
        archive_path_));
  }
  if (health.slot_damaged)
    warn(fmt::format("a commit slot of {} was damaged; the next write mends it", archive_path_));
  if (health.index_rebuilt) {
    warn(fmt::format("the index of {} was damaged and had to be rebuilt{}", archive_path_,
                     health.records_lost
                         ? ", and records are lost; `kvtrie repair` saves the rest"
                         : "; no session is lost, and `kvtrie compact` keeps the new one"));
  }
}

}  // namespace kvtrie
