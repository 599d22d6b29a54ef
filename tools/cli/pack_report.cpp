#include "tools/cli/pack_report.h"

#include "tools/cli/text.h"

namespace kvtrie {

void report_session(Context& context, const PackResult& result) {
  const SessionInfo& info = result.info;
  std::string line =
      fmt::format("{}: {}, {}", info.name, info.format, human_size(info.source_bytes));
  if (info.tokens) line += ", " + counted(*info.tokens, "token");
  if (result.was_present) {
    line += ", already there";
  } else if (result.shared_tokens != 0) {
    line += fmt::format(" ({} shared)", result.shared_tokens);
  }
  context.report(line);
}

void report_totals(Context& context, std::span<const PackResult> results, uint64_t bytes_added,
                   const Json& extra) {
  uint64_t source_bytes = 0;
  uint64_t profile_bytes = 0;
  Json sessions = Json::array();
  for (const PackResult& result : results) {
    source_bytes += result.info.source_bytes;
    profile_bytes += result.profile_bytes;
    if (!context.wants_json()) continue;
    sessions.push_back(json_of(result.info));
    sessions.back()["shared_tokens"] = result.shared_tokens;
  }
  Json object{
      {"sessions", sessions}, {"bytes_added", bytes_added}, {"profile_bytes", profile_bytes}};
  object.update(extra);
  if (context.wants_json()) return context.print_json(object);
  if (bytes_added == 0)
    return context.report(fmt::format("Nothing new for {}", context.archive_path()));
  const uint64_t session_bytes = bytes_added - profile_bytes;
  context.report(
      fmt::format("{} of {} added {} to {} ({:.2f}x){}", counted(results.size(), "session"),
                  human_size(source_bytes), human_size(session_bytes), context.archive_path(),
                  static_cast<double>(source_bytes) / static_cast<double>(session_bytes),
                  profile_bytes == 0 ? "" : ", and the profile " + human_size(profile_bytes)));
}

}  // namespace kvtrie
