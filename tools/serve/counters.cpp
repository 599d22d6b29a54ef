#include "tools/serve/counters.h"

#include "codec/error.h"

namespace kvtrie {
namespace {

// These are each counter's name and help text, in the order of Counter.
constexpr auto kNames = std::to_array<std::pair<const char*, const char*>>({
    {"requests", "Requests that took a slot."},
    {"prompt_tokens", "Tokens in the prompts that could be cached."},
    {"reused_tokens", "Prompt tokens that the server says it did not prefill."},
    {"restores", "Sessions restored into a slot."},
    {"restored_tokens", "Tokens restored from the archive."},
    {"restore_seconds", "Time spent restoring."},
    {"saves", "Slots committed to the archive."},
    {"save_seconds", "Time spent saving."},
    {"archive_written_bytes", "Bytes written to the archive, compaction included."},
    {"slot_file_written_bytes", "Bytes written to slot files, which are removed at once."},
    {"evicted_sessions", "Sessions evicted to keep within the size limit."},
    {"warnings", "Saves and restores that failed, and other trouble."},
    {"server_restarts", "Times that the supervised server was started again."},
    {"housekeeping_written_bytes", "Those of the archive's bytes that hold no new session."},
    {"refused_requests", "Requests and connections that were past a limit."},
    {"profiles_trained", "Profiles for the lossy codec that serve has trained and stored."},
    {"converted_sessions", "Exact sessions that have been made lossy."},
    {"training_server_seconds", "Time for which the trainer has kept the server busy."},
});

}  // namespace

bool Counters::attempt(std::string_view outcome, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    const auto* const ours = dynamic_cast<const Error*>(&error);
    if (ours != nullptr && ours->kind() == ErrorKind::kInterrupted) return false;
    warn(fmt::format("{}: {}", outcome, explain(error.what(), remedy_of(error))));
    return false;
  }
}

std::vector<std::pair<std::string, double>> Counters::values() const {
  static_assert(kNames.size() == std::tuple_size_v<decltype(values_)>);
  std::vector<std::pair<std::string, double>> named(kNames.size());
  for (size_t i = 0; i < kNames.size(); ++i) named[i] = {kNames[i].first, values_[i]};
  return named;
}

std::string Counters::exposition(bool hides_sharing) const {
  std::string text;
  for (size_t i = 0; i < kNames.size(); ++i) {
    const auto counter = static_cast<Counter>(i);
    if (hides_sharing && (counter == Counter::kArchiveBytes || counter == Counter::kSaveSeconds))
      continue;
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} counter\n{0} {2}\n",
                        fmt::format("kvtrie_{}_total", kNames[i].first), kNames[i].second,
                        values_[i].load());
  }
  return text;
}

}  // namespace kvtrie
