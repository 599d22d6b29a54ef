#include "tools/cli/report/conversation_report.h"

#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

double seconds_of(uint64_t microseconds) { return static_cast<double>(microseconds) / 1e6; }

std::string with_share(uint64_t tokens, uint64_t all) {
  return fmt::format(
      "{} ({:.1f}%)", tokens,
      100 * static_cast<double>(tokens) / static_cast<double>(std::max<uint64_t>(all, 1)));
}

}  // namespace

Json json_of(const StoredConversation& conversation) {
  return {{"id", conversation.id},
          {"title", conversation.title},
          {"model", conversation.model.empty() ? Json() : Json(conversation.model)},
          {"turns", conversation.turns},
          {"tokens", conversation.tokens},
          {"stored_bytes", conversation.stored_bytes},
          {"last_used_s", conversation.last_used_s},
          {"sessions", conversation.sessions}};
}

Json json_of(std::span<const StoredConversation> conversations) {
  Json list = Json::array();
  for (const StoredConversation& conversation : conversations)
    list.push_back(json_of(conversation));
  return list;
}

Json json_of(const ServingTotals& totals) {
  return {{"requests", totals.requests},
          {"prompt_tokens", totals.prompt_tokens},
          {"reused_tokens", totals.reused_tokens},
          {"restores", totals.restores},
          {"restored_tokens", totals.restored_tokens},
          {"restore_seconds", seconds_of(totals.restore_us)},
          {"prefill_seconds_saved", seconds_of(totals.saved_us)}};
}

Json json_of(const Miss& miss) {
  return {{"time_s", miss.time_s}, {"count", miss.count},     {"model", miss.model},
          {"reason", miss.reason}, {"session", miss.session}, {"position", miss.position}};
}

std::string conversation_table(std::span<const StoredConversation> conversations) {
  std::vector<std::vector<std::string>> rows;
  for (const StoredConversation& one : conversations) {
    rows.push_back(
        {one.id, human_time(one.last_used_s), one.turns != 0 ? counted(one.turns, "turn") : "-",
         one.tokens != 0 ? counted(one.tokens, "token") : "-", human_size(one.stored_bytes),
         one.model.empty() ? "-" : printable(one.model), printable(one.title)});
  }
  return format_table(rows, {2, 3, 4});
}

std::vector<std::pair<std::string, std::string>> describe(const ServingTotals& totals) {
  return {{"requests", std::to_string(totals.requests)},
          {"prompt tokens", std::to_string(totals.prompt_tokens)},
          {"not prefilled", with_share(totals.reused_tokens, totals.prompt_tokens)},
          {"restored by kvtrie", with_share(totals.restored_tokens, totals.prompt_tokens)},
          {"prefill time saved", totals.restored_tokens != 0 && totals.priced_tokens == 0
                                     ? "not known yet"
                                     : human_duration(seconds_of(totals.saved_us))},
          {"time spent restoring", human_duration(seconds_of(totals.restore_us))}};
}

}  // namespace kvtrie
