#include "format/session/token_index.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "format/trie/span_tree.h"

namespace kvtrie {
namespace {

// A node's entries share the high half of their keys. Sessions that end there come first, then
// edges.
constexpr uint64_t kFirstEdge = uint64_t{1} << 63;
// One search reads at most this many sessions along the prompt, and as many off it.
constexpr int kMostCandidates = 64;
// A node is sought from the root alone for this many edges, which is as far as most paths go. After
// that, each edge is followed by a few tries from the end, as a turn has many tokens.
constexpr int kEdgesBeforeTries = 16;
constexpr int kTriesForEachEdge = 4;
// The same tokens may be stored under a few origins, codecs or cache types.
constexpr int kMostNeighboursAtNode = 4;
// A neighbour is first taken to part from a list within this many tokens of its end.
constexpr uint32_t kFirstTailTokens = 64;
// This entry is present unless the index was rebuilt and this table not yet filled again.
const IndexKey kCompleteMark(IndexTable::kTokens, {});  // NOLINT(*-throwing-static-initialization)

IndexKey key_of(uint64_t node, uint64_t entry) {
  return {IndexTable::kTokens, {.low = entry, .high = node}};
}
uint64_t edge_entry(Token token) { return kFirstEdge | static_cast<uint32_t>(token); }
uint64_t session_entry(const SessionInfo& info) { return session_key(info.name).low >> 1; }

uint64_t hash_after(uint64_t hash, Token token) {
  return checksum_of(bytes_of(std::span(&token, 1)), hash);
}

}  // namespace

uint32_t common_length(std::span<const Token> a, std::span<const Token> b) {
  // Whole blocks go through memcmp, which is several times quicker than a loop.
  constexpr size_t kBlock = 1024;
  size_t same = 0;
  while (same + kBlock <= std::min(a.size(), b.size()) &&
         std::memcmp(&a[same], &b[same], kBlock * sizeof(Token)) == 0)
    same += kBlock;
  return static_cast<uint32_t>(std::ranges::mismatch(a.subspan(same), b.subspan(same)).in1 -
                               a.begin());
}

std::vector<Token> Neighbour::all_tokens(std::span<const Token> list) const {
  std::vector<Token> tokens(list.begin(), list.begin() + common);
  tokens.insert(tokens.end(), rest.begin(), rest.end());
  return tokens;
}

TokenIndex::TokenIndex(Archive& archive, SessionReader& reader)
    : archive_(archive), reader_(reader) {
  refill();
}

void TokenIndex::refill() {
  if (archive_.look_up(IndexTable::kTokens, kCompleteMark.digest())) return;
  add_all(archive_.sessions());
  archive_.index().put(kCompleteMark, {});
}

TokenIndex::Node TokenIndex::read_edge(uint32_t from_depth, std::string_view value) {
  ByteReader in(bytes_of(value), "the index");
  const Node to{.depth = in.bounded(kMaxRows, "depth"), .hash = in.u64()};
  if (to.depth <= from_depth) in.corrupt("an edge does not lead down");
  return to;
}

void TokenIndex::check(Archive& archive) {
  const auto for_each_edge = [&](const auto& visit) {
    archive.index().for_each(
        [&](const IndexKey& key, const std::string& value) {
          if (key.digest().low >= kFirstEdge) visit(key.digest().high, value);
        },
        IndexTable::kTokens);
  };
  const bool sound = survives_damage([&] {
    std::map<uint64_t, uint32_t> depths;  // by a node's hash; no edge leads to a root
    for_each_edge([&](uint64_t /*from*/, std::string_view value) {
      const Node to = read_edge(0, value);
      depths[to.hash] = std::max(depths[to.hash], to.depth);
    });
    for_each_edge([&](uint64_t from, std::string_view value) { read_edge(depths[from], value); });
  });
  if (!sound) archive.rebuild_index();
}

std::optional<TokenIndex::Node> TokenIndex::edge(Node from, Token token) {
  const std::optional<std::string> value =
      archive_.index().find(key_of(from.hash, edge_entry(token)));
  if (!value) return std::nullopt;
  return read_edge(from.depth, *value);
}

void TokenIndex::put_edge(Node from, Token token, Node to) {
  Bytes value;
  ByteWriter out(value);
  out.varint(to.depth);
  out.u64(to.hash);
  archive_.index().put(key_of(from.hash, edge_entry(token)), std::string(text_of(value)));
}

std::optional<IndexEntry> TokenIndex::entry_of(Node node, uint64_t from) {
  std::optional<IndexEntry> entry = archive_.index().first_from(key_of(node.hash, from));
  if (entry && entry->key <= key_of(node.hash, edge_entry(-1))) return entry;
  return std::nullopt;
}

bool TokenIndex::has_edges(Node node) { return entry_of(node, kFirstEdge).has_value(); }

TokenIndex::Node TokenIndex::follow(const ModelIdentity& identity, std::span<const Token> tokens) {
  const uint64_t root = identity.key();
  if (hashes_.empty() || hashes_.front() != root) hashes_.assign(1, root);
  const uint32_t same = common_length(list_, tokens);
  hashes_.resize(std::min(hashes_.size(), size_t{same} + 1));
  list_.resize(same);
  list_.insert(list_.end(), tokens.begin() + same, tokens.end());
  return deepest_node(list_.size());
}

// Returns the node that the list would have at this depth, whether or not the table has it.
TokenIndex::Node TokenIndex::place_at(size_t depth) {
  while (hashes_.size() <= depth)
    hashes_.push_back(hash_after(hashes_.back(), list_[hashes_.size() - 1]));
  return {.depth = static_cast<uint32_t>(depth), .hash = hashes_[depth]};
}

TokenIndex::Node TokenIndex::deepest_node(size_t most_depth) {
  Node node = place_at(0);
  for (int edges = 0; node.depth < most_depth; ++edges) {
    const std::optional<Node> next = edge(node, list_[node.depth]);
    if (!next || next->depth > most_depth || place_at(next->depth) != *next) break;
    node = *next;
    if (edges < kEdgesBeforeTries) continue;
    for (int i = 0; i < kTriesForEachEdge && most_depth > node.depth; ++i, --most_depth) {
      if (entry_of(place_at(most_depth), 0)) return place_at(most_depth);
    }
  }
  return node;
}

// Returns the far end of the edge on which the list leaves its deepest node, if there is one.
std::optional<TokenIndex::Node> TokenIndex::edge_onwards(Node node) {
  return node.depth < list_.size() ? edge(node, list_[node.depth]) : std::nullopt;
}

bool TokenIndex::visit_sessions_at(Node node, int& budget, const Visit& visit) {
  for (auto entry = entry_of(node, 0); entry && entry->key.digest().low < kFirstEdge;
       entry = entry_of(node, entry->key.digest().low + 1)) {
    if (budget-- <= 0) return false;
    std::optional<Session> session;
    survives_damage([&] {
      ByteReader in(bytes_of(entry->value), "the index");
      if (const std::optional<SessionEntry> found = archive_.find_session(read_digest(in)))
        session = archive_.read_session(*found);
    });
    if (session && !session->info.is_tokens_only() &&
        session->info.identity.key() == hashes_.front() && !visit(*session, node))
      return false;
  }
  return true;
}

void TokenIndex::visit_sessions_below(Node node, int& budget, const Visit& visit) {
  struct Step {
    Node node;
    uint64_t next_entry;
  };
  if (!visit_sessions_at(node, budget, visit)) return;
  std::vector<Step> stack{{.node = node, .next_entry = kFirstEdge}};
  while (!stack.empty()) {
    const std::optional<IndexEntry> entry = entry_of(stack.back().node, stack.back().next_entry);
    if (!entry) {
      stack.pop_back();
      if (budget-- <= 0) return;
      continue;
    }
    stack.back().next_entry = entry->key.digest().low + 1;
    const std::optional<Node> child =
        edge(stack.back().node, static_cast<Token>(entry->key.digest().low));
    if (!child) continue;
    if (!visit_sessions_at(*child, budget, visit)) return;
    stack.push_back({.node = *child, .next_entry = kFirstEdge});
  }
}

// Reads the session's tokens backwards from where it may part from the list, until they lead from
// the list's hash to that of `end`, the node that lists the session.
std::optional<Neighbour> TokenIndex::as_neighbour(Session& session, Node end,
                                                  uint32_t least_common) {
  if (session.info.tokens != end.depth) return std::nullopt;
  const uint32_t most_common = std::min(end.depth, static_cast<uint32_t>(list_.size()));
  for (uint32_t tail = kFirstTailTokens;; tail *= 8) {
    const uint32_t first = most_common - std::min(tail, most_common - least_common);
    std::vector<Token> rest;
    if (!survives_damage([&] { rest = reader_.token_cache().read_from(session, first); }))
      return std::nullopt;
    uint64_t hash = place_at(first).hash;
    for (const Token token : rest) hash = hash_after(hash, token);
    if (hash == end.hash) {
      const uint32_t same = common_length(rest, std::span(list_).subspan(first));
      rest.erase(rest.begin(), rest.begin() + same);
      return Neighbour{
          .session = std::move(session), .common = first + same, .rest = std::move(rest)};
    }
    if (first == least_common) return std::nullopt;
  }
}

std::optional<Neighbour> TokenIndex::neighbour_below(Node node, uint32_t least_common) {
  std::optional<Neighbour> found;
  int budget = kMostCandidates;
  visit_sessions_below(node, budget, [&](Session& session, Node end) {
    found = as_neighbour(session, end, least_common);
    return !found;
  });
  return found;
}

std::vector<Neighbour> TokenIndex::neighbours(const ModelIdentity& identity,
                                              std::span<const Token> tokens) {
  std::vector<Neighbour> found;
  const auto take = [&](std::optional<Neighbour> neighbour, bool is_first_to_part) {
    if (neighbour) found.emplace_back(std::move(*neighbour)).is_first_to_part = is_first_to_part;
  };
  const Node node = follow(identity, tokens);
  if (const std::optional<Node> next = edge_onwards(node))
    take(neighbour_below(*next, node.depth), true);
  int budget = kMostNeighboursAtNode;
  visit_sessions_at(node, budget, [&](Session& session, Node end) {
    take(as_neighbour(session, end, node.depth), !has_edges(node));
    return true;
  });
  if (found.empty() && node.depth != 0) take(neighbour_below(node, node.depth), false);
  return found;
}

void TokenIndex::visit_sessions_from(const ModelIdentity& identity, std::span<const Token> tokens,
                                     const std::function<bool(const Session&)>& visit) {
  if (tokens.empty()) return;
  const Node node = follow(identity, tokens);
  const std::optional<Node> top = node.depth == tokens.size() ? node : edge_onwards(node);
  int budget = kMostCandidates;
  if (top && top->depth >= tokens.size())
    visit_sessions_below(*top, budget, [&](Session& session, Node) { return visit(session); });
}

void TokenIndex::add_all(std::span<const SessionEntry> sessions) {
  SpanTree tree(archive_);
  std::vector<std::tuple<uint64_t, SpanTree::PlacedSpan, const SessionEntry*>> order;
  for (const SessionEntry& entry : sessions) {
    survives_damage([&] {
      const Session session = archive_.read_session(entry);
      if (session.info.is_tokens_only() || session.info.tokens.value_or(0) == 0) return;
      order.emplace_back(session.info.identity.key(), tree.add(session, 0).back(), &entry);
    });
  }
  tree.cut();
  // In the trie's order, each list has the most in common with the one before it.
  std::ranges::stable_sort(order, {}, [&](const auto& one) {
    return std::pair(std::get<0>(one), tree.runs().rank(tree.last_run(std::get<1>(one))));
  });
  for (const auto& one : order) {
    survives_damage([&] {
      const Session session = archive_.read_session(*std::get<2>(one));
      add(session.info, reader_.token_cache().read(session));
    });
  }
}

void TokenIndex::add(const SessionInfo& info, std::span<const Token> tokens) {
  if (tokens.empty()) return;
  Node node = follow(info.identity, tokens);
  // The list leaves this edge, or ends on it. Edges hold no tokens, so a session below says where.
  // If all of those are damaged, the edge is given up.
  if (const std::optional<Node> next = edge_onwards(node)) {
    const std::optional<Neighbour> other = neighbour_below(*next, node.depth);
    if (other && other->common > node.depth && other->common < next->depth) {
      const Node middle = place_at(other->common);
      put_edge(node, list_[node.depth], middle);
      put_edge(middle, other->rest.front(), *next);
      node = middle;
    }
  }
  const Node end = place_at(list_.size());
  if (end != node) put_edge(node, list_[node.depth], end);
  Bytes value;
  ByteWriter out(value);
  write_digest(session_key(info.name), out);
  archive_.index().put(key_of(end.hash, session_entry(info)), std::string(text_of(value)));
}

void TokenIndex::remove(const SessionInfo& info, std::span<const Token> tokens) {
  Node node = follow(info.identity, tokens);
  if (node.depth != tokens.size()) return;
  Index& index = archive_.index();
  index.erase(key_of(node.hash, session_entry(info)));
  // A node with nothing left goes, and one with a single edge left is bridged.
  while (node.depth != 0) {
    const Node parent = deepest_node(node.depth - 1);
    if (edge_onwards(parent) != node) return;
    const IndexKey link = key_of(parent.hash, edge_entry(tokens[parent.depth]));
    const std::optional<IndexEntry> first = entry_of(node, 0);
    if (!first) {
      index.erase(link);
      node = parent;
      continue;
    }
    const uint64_t only = first->key.digest().low;
    if (only >= kFirstEdge && !entry_of(node, only + 1)) {
      index.put(link, first->value);
      index.erase(first->key);
    }
    return;
  }
}

bool TokenIndex::is_continued(const ModelIdentity& identity, std::span<const Token> tokens) {
  const Node node = follow(identity, tokens);
  return !tokens.empty() && node.depth == tokens.size() && has_edges(node);
}

std::optional<PrefixMatch> TokenIndex::search(const ModelIdentity& identity,
                                              std::span<const Token> prompt, const Usable& usable) {
  std::optional<PrefixMatch> best;
  const auto supplied = [&] { return best ? best->tokens : 0; };
  // Each walk is over sessions that share equally many tokens, so it ends at one that supplies all.
  const Visit consider = [&](Session& session, Node /*end*/) {
    uint32_t common = 0;
    if (!session.info.identity.is_same_model(identity) || !survives_damage([&] {
          common = common_length(prompt, reader_.token_cache().read(session));
        }))
      return true;
    const uint32_t tokens = usable(session, common);
    if (tokens > supplied()) best = {.session = std::move(session), .tokens = tokens};
    return tokens < common;
  };
  // Sessions that end on the prompt's path are usable whatever the model, so they have a budget of
  // their own. A session that leaves the path may not be, if its state cannot be rewound.
  int on_path = kMostCandidates;
  int off_path = kMostCandidates;
  Node node = follow(identity, prompt);
  if (const std::optional<Node> next = edge_onwards(node))
    visit_sessions_below(*next, off_path, consider);
  while (node.depth > supplied() && (on_path > 0 || off_path > 0)) {
    visit_sessions_at(node, on_path, consider);
    if (node.depth > supplied()) visit_sessions_below(node, off_path, consider);
    if (node.depth > supplied()) node = deepest_node(node.depth - 1);
  }
  return best;
}

std::optional<PrefixMatch> TokenIndex::longest_prefix(const ModelIdentity& identity,
                                                      std::span<const Token> prompt,
                                                      const Usable& usable) {
  std::optional<PrefixMatch> best;
  const bool was_rebuilt = archive_.health().index_rebuilt;
  if (!survives_damage([&] { best = search(identity, prompt, usable); }))
    archive_.rebuild_index();
  else if (archive_.health().index_rebuilt == was_rebuilt)
    return best;
  refill();
  return search(identity, prompt, usable);
}

}  // namespace kvtrie
