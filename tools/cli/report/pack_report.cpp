#include "tools/cli/report/pack_report.h"

#include <algorithm>

#include "tools/cli/terminal/text.h"

namespace kvtrie {

Json json_of(const PackResult& result) {
  Json session = json_of(result.info);
  session["shared_tokens"] = result.shared_tokens;
  if (result.info.is_lossy())
    session["measured_kl"] = result.measured_kl ? Json(*result.measured_kl) : Json();
  return session;
}

void note_codecs(Context& context, const CodingSpec& coding,
                 std::span<const IngestedSession> results) {
  bool unmeasured = false;
  for (const PackResult& result : results) {
    const SessionInfo& info = result.info;
    unmeasured = unmeasured || (info.is_lossy() && !result.was_present && !result.measured_kl);
    if (info.codec != coding.codec().id && info.tokens) {
      context.warn(fmt::format("'{}' is stored exactly: {}", info.name, coding.codec().what_fits));
    } else if (!info.is_lossy() && info.origin == Origin::kContinued && !result.was_present) {
      context.note(fmt::format("'{}' continues lossy rows; with --codec lossy it would share them",
                               info.name));
    }
  }
  const auto is_new = [&](const PackResult& result) {
    return result.info.codec == coding.codec().id && !result.was_present;
  };
  if (const auto first = std::ranges::find_if(results, is_new); first != results.end())
    coding.tell_risk(first->info.identity, context.notices());
  if (unmeasured) {
    context.note(
        "the divergence is calibrated on the profile's text, not guaranteed; `kvtrie verify "
        "--model` measures it");
  }
}

void report_session(Context& context, const PackResult& result) {
  const SessionInfo& info = result.info;
  std::string line =
      fmt::format("{}: {}, {}", info.name, info.format, human_size(info.source_bytes));
  if (info.tokens) line += ", " + counted(*info.tokens, "token");
  if (!result.was_present && result.shared_tokens != 0)
    line += fmt::format(" ({} shared)", result.shared_tokens);
  if (info.codec != Codec::kExact) line += ", " + describe_codec(info);
  if (result.measured_kl) line += fmt::format(", measured at KL {:.2g}", *result.measured_kl);
  if (result.was_present) line += ", already there";
  context.report(line);
}

void report_totals(Context& context, const IngestReport& report, const Json& extra) {
  const std::span results(report.sessions);
  const uint64_t bytes_added = report.bytes_added;
  uint64_t source_bytes = 0;
  uint64_t profile_bytes = 0;
  Json sessions = Json::array();
  for (const PackResult& result : results) {
    source_bytes += result.info.source_bytes;
    profile_bytes += result.profile_bytes;
    if (context.wants_json()) sessions.push_back(json_of(result));
  }
  Json object{{"sessions", sessions},
              {"bytes_added", bytes_added},
              {"profile_bytes", profile_bytes},
              {"vocabulary_bytes", report.vocabulary_bytes}};
  object.update(extra);
  if (context.wants_json()) return context.print_json(object);
  if (bytes_added == 0)
    return context.report(fmt::format("Nothing new for {}", context.archive_path()));
  const uint64_t session_bytes = bytes_added - profile_bytes - report.vocabulary_bytes;
  std::string once;
  if (profile_bytes != 0) once += ", and the profile " + human_size(profile_bytes);
  if (report.vocabulary_bytes != 0)
    once += ", and the model's vocabulary " + human_size(report.vocabulary_bytes);
  context.report(
      fmt::format("{} of {} added {} to {} ({:.2f}x){}", counted(results.size(), "session"),
                  human_size(source_bytes), human_size(session_bytes), context.archive_path(),
                  static_cast<double>(source_bytes) / static_cast<double>(session_bytes), once));
}

}  // namespace kvtrie
