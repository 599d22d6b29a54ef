#include <fmt/ranges.h>

#include "tools/cli/command.h"
#include "tools/cli/report/feature_names.h"
#include "tools/cli/report/file_report.h"
#include "tools/cli/report/html_page.h"
#include "tools/cli/report/nearest.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

constexpr size_t kUsualCharts = 8;
constexpr size_t kUsualNeighbours = 10;

class Inspect final : public Command {
 public:
  Usage usage() const override {
    return {"PATH", 1, 1,
            "For an archive: its totals, where its bytes go, and its trie. Each line of the trie "
            "is a run of\n"
            "tokens that is stored once, with the sessions that end there, and d, which is -log2 "
            "of the\n"
            "probability of all the tokens up to there. For a cache file: its layout.\n"
            "For a profile: its model, and what each level costs.",
            "kvtrie inspect chats.kvt"};
  }

  void declare(Options& options) override {
    options.flag("all", all_, "draw the whole trie, however large, or list all near sessions");
    options.text(
        "html", "OUT", html_,
        "write one page with the conversations, the time saved, the trie with its text, the bytes, "
        "and the bits a value by layer");
    options.flag("no-text", no_text_, "leave the conversations and all their text out of it");
    options.flag("force,f", force_, "overwrite it");
    options.text("nearest", "NAME", nearest_, "list the sessions that begin most like this one");
  }

  void run(Operands operands, Context& context) override {
    retry_if_freed([&] { inspect(operands, context); });
  }

 private:
  void inspect(Operands operands, Context& context) {
    if (nearest_ && html_) fail(ErrorKind::kInvalidArgument, "give --nearest or --html, not both");
    if (nearest_)
      return print_nearest(context.read(operands[0]), *nearest_, all_ ? SIZE_MAX : kUsualNeighbours,
                           context);
    if (const std::unique_ptr<File> file = context.files().open(operands[0], Access::kRead);
        !has_archive_magic(*file)) {
      if (html_)
        fail(ErrorKind::kInvalidArgument, "--html draws an archive, and {} is none; pack it first",
             operands[0]);
      return has_profile_magic(*file) ? inspect_profile(*file, context)
                                      : inspect_cache(*file, context);
    }
    Archive& archive = context.read(operands[0]);
    if (html_) check_output(context.files(), archive, *html_, force_);
    const ArchiveInventory totals = take_inventory(archive);
    const Footprint& footprint = totals.footprint;
    PageContent page = outline_of(archive, totals, operands[0], all_ ? SIZE_MAX : kUsualLines);
    if (html_) {
      if (!no_text_) add_texts(page, archive, context.runtime(), footprint, {});
      page.costs = measure_layer_costs(archive, context.runtime(), footprint,
                                       all_ ? SIZE_MAX : kUsualCharts);
      write_page(*html_, page, context);
    }
    if (context.wants_json()) {
      print_json(totals, page.edges, archive.features(), context);
    } else if (!html_) {
      print_text(page, context);
      if (archive.features() != 0)
        context.print(fmt::format("Release 1.0 cannot open it, as it has {}.\n",
                                  fmt::join(names_of(archive.features()), ", ")));
    }
    if (!footprint.unreadable.empty())
      fail(ErrorKind::kCorrupt, "the records of {} are damaged", list_names(footprint.unreadable));
  }

  static Json sessions_of(const ArchiveInventory& inventory) {
    Json sessions = Json::array();
    for (const ArchiveInventory::Item& item : inventory.sessions) {
      Json session = json_of(item.info);
      session.update({{"stored_bytes", item.bytes.stored},
                      {"own_bytes", item.bytes.own},
                      {"uses", item.use.count},
                      {"last_used_s", item.use.count != 0 ? Json(item.use.last_s) : Json()}});
      sessions.push_back(std::move(session));
    }
    return sessions;
  }

  static void print_json(const ArchiveInventory& totals, const std::vector<TrieEdge>& edges,
                         Features features, Context& context) {
    Json bytes;
    for (size_t kind = 0; kind < kContentKinds; ++kind)
      bytes[kContentNames[kind]] = totals.bytes_by_content[kind];
    bytes["reclaimable"] = totals.reclaimable_bytes;
    Json trie = Json::array();
    for (const TrieEdge& edge : std::span(edges).subspan(1)) {
      trie.push_back({{"parent", edge.parent == 0 ? Json() : Json(edge.parent - 1)},
                      {"tokens", edge.tokens},
                      {"bytes", edge.size_bytes},
                      {"lossy", edge.content == Content::kLossyRows},
                      {"prefix_bits", edge.prefix_bits ? Json(*edge.prefix_bits) : Json()},
                      {"sessions", edge.sessions}});
    }
    context.print_json(
        {{"archive_bytes", totals.archive_bytes},
         {"source_bytes", totals.source_bytes},
         {"profile_bytes", totals.bytes_by_content[static_cast<size_t>(Content::kProfiles)]},
         {"format_version", kFormatVersion},
         {"features", names_of(features)},
         {"session_count", totals.sessions.size()},
         {"lossy_session_count", totals.lossy_sessions},
         {"tokens", totals.tokens},
         {"stored_tokens", stored_tokens(edges)},
         {"bytes", bytes},
         {"trie", trie},
         {"sessions", sessions_of(totals)},
         {"damaged", totals.footprint.unreadable}});
  }

  static void print_text(const PageContent& page, Context& context) {
    std::vector<std::vector<std::string>> rows;
    rows.reserve(page.bytes.size());
    for (const auto& [label, size] : page.bytes) rows.push_back({"", label, human_size(size)});
    context.print(fmt::format("{}: {}\n{}\n{}", printable(page.title), page.summary,
                              format_table(rows, {2}), draw_trie(page.edges, page.most_lines)));
  }

  void write_page(const std::string& path, const PageContent& page, Context& context) const {
    const std::unique_ptr<File> file = context.files().create(path);
    file->write(0, bytes_of(html_page(page)));
    if (!file->publish(force_)) refuse_existing(path);
    context.report("Wrote " + path);
  }

  bool all_ = false;
  bool force_ = false;
  bool no_text_ = false;
  std::optional<std::string> html_;
  std::optional<std::string> nearest_;
};

}  // namespace

std::unique_ptr<Command> make_inspect() { return std::make_unique<Inspect>(); }

}  // namespace kvtrie
