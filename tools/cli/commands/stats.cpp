#include <ranges>

#include "tools/cli/flags/selection_flags.h"
#include "tools/cli/report/conversation_report.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

Json json_of(const ServingRecord& record, uint64_t archive_bytes) {
  Json object = kvtrie::json_of(record.totals());
  object.update(
      {{"archive_bytes", archive_bytes}, {"models", Json::array()}, {"misses", Json::array()}});
  for (const auto& [key, model] : record.models)
    object["models"].emplace_back(Json{{"name", model.name}}).update(kvtrie::json_of(model.totals));
  for (const Miss& miss : std::views::reverse(record.misses))
    object["misses"].push_back(kvtrie::json_of(miss));
  return object;
}

std::string totals_table(const ServingTotals& totals) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [label, value] : describe(totals)) rows.push_back({"", label, value});
  return format_table(rows, {});
}

class Stats final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE", 1, 1,
            "Prints the totals of every `serve` that has used the archive, and the latest misses "
            "with their\n"
            "reasons. The time saved is that of prefilling the restored tokens, at the rate that "
            "each model\n"
            "has shown. A proxy that is running adds its share within a few seconds.",
            "kvtrie stats chats.kvt"};
  }

  void run(Operands operands, Context& context) override {
    refuse_if_nothing_stored(operands[0]);
    ServingRecord record;
    const uint64_t archive_bytes = retry_if_freed([&] {
      Archive& archive = context.read(operands[0]);
      record = ServingRecord::read(archive);
      return archive.occupied_bytes();
    });
    record.price_restores();
    if (context.wants_json()) return context.print_json(json_of(record, archive_bytes));

    std::string text = fmt::format("{}: {}\n{}", printable(operands[0]), human_size(archive_bytes),
                                   totals_table(record.totals()));
    for (const auto& [key, model] : record.models) {
      if (record.models.size() > 1)
        text += fmt::format("\n{}:\n{}", printable(model.name), totals_table(model.totals));
    }
    std::vector<std::vector<std::string>> rows;
    for (const Miss& miss : std::views::reverse(record.misses))
      rows.push_back({"", human_time(miss.time_s), counted(miss.count, "request"),
                      printable(miss.model), printable(miss.reason)});
    context.print(text + (rows.empty() ? "" : "\nThe latest misses:\n" + format_table(rows, {2})));
  }
};

}  // namespace

std::unique_ptr<Command> make_stats() { return std::make_unique<Stats>(); }

}  // namespace kvtrie
