#include "tools/cli/report/html_page.h"

#include <algorithm>

#include "tools/cli/flags/coding_flags.h"

#include "tools/cli/report/html_conversations.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --a: #3572b0; --b: #d9822b; --c: #3d9970; --line: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1, h3, td { overflow-wrap: anywhere } h2 { margin-top: 2.2rem } h3 { font-size: 1rem; margin-bottom: 0 }
p { opacity: .8; margin-top: .3rem } table { width: 100%; border-collapse: collapse; table-layout: fixed }
td { padding: 0 .5rem 0 0 } .number { text-align: right; width: 5.5rem } .label { width: 30% }
.track { position: relative; height: 1.5rem }
.track i { position: absolute; top: .25rem; height: 1rem; min-width: 2px; background: var(--a);
  box-sizing: border-box; border-right: 1px solid Canvas }
.track u { position: absolute; bottom: .75rem; border-left: 1px solid var(--a) }
.name { white-space: nowrap; overflow: hidden; text-overflow: ellipsis }
.track .lossy, .v { background: var(--b); fill: var(--b) } .track .modelled { background: var(--c) }
.k { background: var(--a); fill: var(--a) } b.k, b.v { color: #fff; padding: 0 .4rem }
svg { width: 100% } svg text { font-size: 11px; fill: currentColor } svg line { stroke: var(--line) }
.totals { display: flex; flex-wrap: wrap; gap: .6rem } .totals dd { margin: 0; font-size: 1.25rem; white-space: nowrap }
.totals div { flex: 1 1 8rem; border: 1px solid var(--line); border-radius: .4rem; padding: .5rem .8rem }
dt, .head, .message h3 { opacity: .7; font-size: .85rem } form { margin-bottom: .6rem } input, button { font: inherit }
.list td { padding: .25rem .6rem .25rem 0; border-bottom: 1px solid var(--line); vertical-align: top }
.id { width: 7.5rem; font-family: monospace } .time { width: 9rem } .model { width: 20% } .count { text-align: right; width: 4rem }
q { opacity: .75; font-family: monospace } .text { width: 42% } .sessions { width: 14% }
.message { border-left: 3px solid var(--line); padding-left: .8rem } .message.user { border-color: var(--a) }
.message.text { width: auto } pre { font: inherit; margin: .2rem 0; white-space: pre-wrap; overflow-wrap: anywhere }
@media (max-width: 50rem) { .id, .model, .count, .sessions { display: none } }
</style>
)";

double percent(uint64_t part, uint64_t whole) {
  return 100 * static_cast<double>(part) / static_cast<double>(std::max<uint64_t>(whole, 1));
}

std::string bytes_table(const PageContent& content) {
  if (content.bytes.empty()) return {};
  uint64_t largest = 0;
  for (const auto& row : content.bytes) largest = std::max(largest, row.second);
  std::string html = "<h2>Where the bytes go</h2>\n<table>\n";
  for (const auto& [label, size] : content.bytes) {
    html += fmt::format(
        R"(<tr><td class="label">{}<td class="number">{}<td><div class="track"><i style="width:{:.2f}%"></i></div>)"
        "\n",
        escaped_html(label), human_size(size), percent(size, largest));
  }
  return html + "</table>\n";
}

// A line runs from a branching to the next save, or to a leaf. Below it come its continuations.
std::string trie_table(const PageContent& content) {
  const std::vector<TrieEdge>& edges = content.edges;
  if (edges.size() <= 1) return {};
  const uint64_t longest = std::ranges::max_element(edges, {}, &TrieEdge::end)->end();
  const bool has_text = !content.edge_texts.empty();
  const char* const names_class = has_text ? "sessions" : "label";
  std::string html = fmt::format(
      "<h2>The trie</h2>\n<p>Each bar is a run of tokens that is stored once, at its place in a "
      "context of up to {}. "
      "Lossy rows are orange, and modelled ones green.</p>\n<table>\n",
      counted(longest, "token"));
  html += fmt::format(
      R"(<tr class="head"><td><td class="number">tokens<td class="number">size{}<td class="{}">sessions)",
      has_text ? R"(<td class="text">text)" : "", names_class);

  const std::vector<size_t> order = edges_in_order(edges, content.most_lines);
  std::vector<size_t> lines(edges.size());
  for (size_t line = 0; line < order.size(); ++line) {
    const size_t e = order[line];
    const TrieEdge& edge = edges[e];
    lines[e] = line;
    const double left = percent(edge.start, longest);
    const auto known = content.edge_texts.find(e);
    const std::string text = known != content.edge_texts.end() ? escaped_html(known->second) : "";
    const std::string names = escaped_html(edge.sessions.empty() ? "" : list_names(edge.sessions));
    const std::string link =
        edge.parent == 0 ? ""
                         : fmt::format(R"(<u style="left:{:.2f}%;height:{}rem"></u>)", left,
                                       1.5 * static_cast<double>(line - lines[edge.parent]));
    html += fmt::format(
        R"(<tr><td><div class="track">{}<i class="{}" style="left:{:.2f}%;width:{:.2f}%" title="tokens {} to {}"></i></div>)"
        R"(<td class="number">{}<td class="number">{}{}<td class="{} name" title="{}">{})"
        "\n",
        link,
        edge.content == Content::kLossyRows      ? "lossy"
        : edge.content == Content::kModelledRows ? "modelled"
                                                 : "",
        left, percent(edge.tokens, longest), edge.start, edge.end(), edge.tokens,
        human_size(edge.size_bytes),
        has_text ? fmt::format(R"(<td class="text name" title="{0}">{0})", text) : "", names_class,
        names, names);
  }
  html += "</table>\n";
  if (const size_t rest = edges.size() - 1 - order.size(); rest != 0)
    html +=
        fmt::format("<p>{} more; `kvtrie inspect --all` draws them.</p>\n", counted(rest, "run"));
  return html;
}

std::string layer_chart(const LayerCosts& costs) {
  constexpr double kLeft = 28;
  constexpr double kWidth = 960;
  constexpr double kBase = 170;
  constexpr double kHeight = 160;
  constexpr size_t kMostLabels = 40;
  double top = 4;
  for (const auto& [index, bits] : costs.layers)
    top = std::max(top, 4 * std::ceil(std::max(bits[0], bits[1]) / 4));
  std::string svg =
      R"(<svg viewBox="0 0 1000 190" role="img" aria-label="Bits a value, by layer">)";
  for (int quarter = 0; quarter <= 4; ++quarter) {
    const double y = kBase - kHeight * quarter / 4;
    svg += fmt::format(
        R"(<line x1="{0}" x2="{1}" y1="{2}" y2="{2}"/><text x="{3}" y="{4}" text-anchor="end">{5}</text>)",
        kLeft, kLeft + kWidth, y, kLeft - 6, y + 4, top * quarter / 4);
  }
  const double step = kWidth / static_cast<double>(costs.layers.size());
  const double bar = std::min(0.4 * step, 40.0);
  size_t place = 0;
  for (const auto& [index, bits] : costs.layers) {
    const double middle = kLeft + step * (static_cast<double>(place) + 0.5);
    for (size_t side = 0; side < 2; ++side) {
      const double height = kHeight * bits[side] / top;
      svg += fmt::format(
          R"(<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"><title>layer {}, {}: {:.2f} bits</title></rect>)",
          "kv"[side], side == 0 ? middle - bar : middle, kBase - height, bar, height, index,
          "KV"[side], bits[side]);
    }
    if (place++ % (costs.layers.size() / kMostLabels + 1) == 0)
      svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", middle,
                         kBase + 15, index);
  }
  return svg + "</svg>\n";
}

std::string layer_section(const PageContent& content) {
  if (content.costs.empty()) return {};
  std::string html =
      R"(<h2>Bits a value, by layer</h2><p><b class="k">K</b> and <b class="v">V</b> of each model's longest session. )"
      "A block holds several layers, so its bytes are split among them by an estimate.</p>\n";
  for (const LayerCosts& costs : content.costs) {
    html += fmt::format(
        "<h3>{}</h3>\n<p>{}; {}; {:.2f} bits a value{}</p>\n", escaped_html(costs.info.name),
        escaped_html(costs.info.identity.describe()), describe_codec(costs.info), costs.bits,
        costs.layers.empty() ? ". This codec's blocks cannot be split by layer." : "");
    if (!costs.layers.empty()) html += layer_chart(costs);
  }
  return html;
}

}  // namespace

std::string html_page(const PageContent& content) {
  return fmt::format("{0}<title>{1}</title></head><body>\n<h1>{1}</h1>\n<p>{2}</p>\n", kHead,
                     escaped_html(content.title), escaped_html(content.summary)) +
         serving_section(content) + conversations_section(content) + messages_section(content) +
         misses_section(content) + bytes_table(content) + trie_table(content) +
         layer_section(content) + "</body></html>\n";
}

}  // namespace kvtrie
