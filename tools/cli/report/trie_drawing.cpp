#include "tools/cli/report/trie_drawing.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "format/compact/ownership.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

// Each edge takes its bits from the first session below it whose surprisals were measured.
void add_prefix_bits(Archive& archive, const Footprint& footprint, std::vector<TrieEdge>& edges) {
  std::set<std::string_view> measured;
  for (const Footprint::Holder& holder : footprint.sessions) {
    if (holder.has_surprisals) measured.insert(holder.info.name);
  }
  for (size_t e = 1; e < edges.size(); ++e) {
    for (const std::string& name : edges[e].sessions) {
      if (!measured.contains(name) || edges[e].prefix_bits || edges[e].end() == 0) continue;
      const Surprisals surprisals = archive.read_session(archive.require_session(name)).surprisals;
      for (size_t at = e; at != 0 && !edges[at].prefix_bits; at = edges[at].parent)
        edges[at].prefix_bits = prefix_bits(surprisals, edges[at].end());
    }
  }
}

std::string describe(const TrieEdge& edge) {
  std::string text =
      fmt::format("{}, {}", edge.tokens == 0 ? "no rows" : counted(edge.tokens, "token"),
                  human_size(edge.size_bytes));
  if (edge.content == Content::kLossyRows) text += ", lossy";
  if (edge.content == Content::kModelledRows) text += ", modelled";
  if (edge.content == Content::kTokens) text += ", tokens only";
  if (edge.prefix_bits) text += fmt::format(", d = {:.0f} bits", *edge.prefix_bits);
  return edge.sessions.empty() ? text : text + "  " + printable(list_names(edge.sessions));
}

}  // namespace

std::vector<TrieEdge> trie_edges(Archive& archive, const Footprint& footprint) {
  // First each run on a session's path gets a node, and then the chains between branchings are
  // joined.
  const Ownership ownership(footprint);
  std::vector<TrieEdge> nodes(1);
  std::vector<size_t> node_of(footprint.shares.size());
  std::vector<size_t> last_nodes;
  for (const Footprint::Holder& holder : footprint.sessions) {
    std::vector<Forest::Node> undrawn;
    Forest::Node run = holder.last_rows;
    for (; ownership.owner(run) != Ownership::kNobody && node_of[run] == 0;
         run = footprint.runs.parent(run))
      undrawn.push_back(run);
    size_t at = node_of[run];
    for (const Forest::Node next : std::views::reverse(undrawn)) {
      const Footprint::Share& share = footprint.shares[next];
      // A window or a recurrent state is drawn along its tokens, too.
      const bool has_rows = share.content == Content::kTokens && !holder.info.is_tokens_only();
      nodes[at].children.push_back(nodes.size());
      nodes.push_back({.parent = at,
                       .tokens = share.rows,
                       .size_bytes = share.size_bytes,
                       .content = has_rows ? Content::kRows : share.content});
      at = node_of[next] = nodes.size() - 1;
    }
    if (at == 0) {
      nodes[0].children.push_back(nodes.size());
      at = nodes.size();
      nodes.emplace_back();
    }
    if (!holder.info.has_tokens_in_trie()) {
      nodes[at] = {.tokens = holder.info.tokens.value_or(0),
                   .size_bytes = holder.record_bytes,
                   .content = Content::kTokens};
    }
    nodes[at].sessions.push_back(holder.info.name);
    last_nodes.push_back(at);
  }
  // A session's windows, states and chunks are drawn with its last edge, unless others have them
  // too. A profile serves a whole model, and belongs to no run of tokens.
  for (uint32_t s = 0; s < footprint.shares.size(); ++s) {
    const Footprint::Share& share = footprint.shares[s];
    if (node_of[s] == 0 && ownership.owner(s) < last_nodes.size() &&
        share.content != Content::kProfiles)
      nodes[last_nodes[ownership.owner(s)]].size_bytes += share.size_bytes;
  }
  std::vector<TrieEdge> edges(1);
  std::vector<size_t> edge_of(nodes.size());
  for (size_t n = 1; n < nodes.size(); ++n) {
    const TrieEdge& above = nodes[nodes[n].parent];
    edge_of[n] = edge_of[nodes[n].parent];
    if (nodes[n].parent == 0 || above.children.size() > 1 || !above.sessions.empty()) {
      edges[edge_of[n]].children.push_back(edges.size());
      edges.emplace_back().parent = edge_of[n];
      edge_of[n] = edges.size() - 1;
    }
    TrieEdge& edge = edges[edge_of[n]];
    edge.tokens += nodes[n].tokens;
    edge.size_bytes += nodes[n].size_bytes;
    edge.sessions = nodes[n].sessions;
    edge.content = std::max(edge.content, nodes[n].content);
  }
  for (TrieEdge& edge : edges) edge.start = edges[edge.parent].end();
  add_prefix_bits(archive, footprint, edges);
  return edges;
}

uint64_t stored_tokens(const std::vector<TrieEdge>& edges) {
  uint64_t tokens = 0;
  for (const TrieEdge& edge : edges) tokens += edge.tokens;
  return tokens;
}

std::vector<size_t> edges_in_order(const std::vector<TrieEdge>& edges, size_t most) {
  std::vector<size_t> order;
  std::vector<size_t> stack(edges.front().children.rbegin(), edges.front().children.rend());
  while (!stack.empty() && order.size() < most) {
    const TrieEdge& edge = edges[order.emplace_back(stack.back())];
    stack.pop_back();
    stack.insert(stack.end(), edge.children.rbegin(), edge.children.rend());
  }
  return order;
}

std::string draw_trie(const std::vector<TrieEdge>& edges, size_t most_lines) {
  struct Pending {
    size_t edge;
    std::string first;  // before its own line
    std::string rest;   // before the lines below it
  };
  std::string drawing;
  std::vector<Pending> stack{{.edge = 0, .first = "", .rest = ""}};
  for (size_t lines = 0; !stack.empty();) {
    const Pending at = std::move(stack.back());
    stack.pop_back();
    const TrieEdge& edge = edges[at.edge];
    if (at.edge != 0) {
      if (lines++ == most_lines)
        return drawing + fmt::format("... and {} more; --all draws them\n", edges.size() - lines);
      drawing += at.first + describe(edge) + "\n";
    }
    // The turns of one conversation stay at one depth.
    if (at.edge != 0 && edge.children.size() == 1) {
      stack.push_back({.edge = edge.children[0], .first = at.rest + "+ ", .rest = at.rest});
      continue;
    }
    for (auto child = edge.children.rbegin(); child != edge.children.rend(); ++child) {
      const bool last = child == edge.children.rbegin();
      stack.push_back({.edge = *child,
                       .first = at.rest + (last ? "└─ " : "├─ "),
                       .rest = at.rest + (last ? "   " : "│  ")});
    }
  }
  return drawing;
}

}  // namespace kvtrie
