#include "format/session/token_index.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace kvtrie {
namespace {

// A node's entries share the high half of their keys. Sessions that end there come first, then
// edges.
constexpr uint64_t kFirstEdge = uint64_t{1} << 63;
// One search reads at most this many sessions along the prompt, and as many off it.
constexpr int kMostCandidates = 64;
// Present unless the index was rebuilt and this table not yet filled again.
const IndexKey kCompleteMark(IndexTable::kTokens, {});  // NOLINT(*-throwing-static-initialization)

IndexKey key_of(uint64_t node, uint64_t entry) {
  return {IndexTable::kTokens, {.low = entry, .high = node}};
}
uint64_t edge_entry(Token token) { return kFirstEdge | static_cast<uint32_t>(token); }
uint64_t session_entry(const SessionInfo& info) { return session_key(info.name).low >> 1; }

}  // namespace

uint32_t common_length(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<uint32_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

TokenIndex::TokenIndex(Archive& archive, SessionReader& reader)
    : archive_(archive), reader_(reader) {
  refill();
}

void TokenIndex::refill() {
  if (archive_.look_up(IndexTable::kTokens, kCompleteMark.digest())) return;
  for (const SessionEntry& entry : archive_.sessions()) {
    survives_damage([&] {
      const Session session = archive_.read_session(entry);
      add(session.info, reader_.read_indexed_tokens(session));
    });
  }
  archive_.index().put(kCompleteMark, {});
}

TokenIndex::Node TokenIndex::advance(Node node, std::span<const Token> tokens, size_t depth) {
  for (; node.depth < depth; ++node.depth)
    node.hash = checksum_of(bytes_of(tokens.subspan(node.depth, 1)), node.hash);
  return node;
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

std::vector<TokenIndex::Node> TokenIndex::path_of(const ModelIdentity& identity,
                                                  std::span<const Token> tokens) {
  std::vector<Node> path{{.depth = 0, .hash = identity.key()}};
  while (path.back().depth < tokens.size()) {
    const std::optional<Node> next = edge(path.back(), tokens[path.back().depth]);
    if (!next || next->depth > tokens.size() || advance(path.back(), tokens, next->depth) != *next)
      break;
    path.push_back(*next);
  }
  return path;
}

bool TokenIndex::visit_sessions_at(Node node, int& budget, const Visit& visit) {
  for (auto entry = entry_of(node, 0); entry && entry->key.digest().low < kFirstEdge;
       entry = entry_of(node, entry->key.digest().low + 1)) {
    if (budget-- <= 0) return false;
    std::optional<Stored> stored;
    survives_damage([&] {
      ByteReader in(bytes_of(entry->value), "the index");
      if (const std::optional<SessionEntry> found = archive_.find_session(read_digest(in))) {
        Session session = archive_.read_session(*found);
        std::vector<Token> tokens = reader_.read_indexed_tokens(session);
        stored = {.session = std::move(session), .tokens = std::move(tokens)};
      }
    });
    if (stored && !visit(*stored)) return false;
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

// `tokens` leave the edge between the two nodes, or end on it. Edges hold no tokens, so a session
// below says where. If all of those are damaged the edge is given up, and `from` is returned.
TokenIndex::Node TokenIndex::split(Node from, Node to, std::span<const Token> tokens) {
  Node middle = from;
  int budget = kMostCandidates;
  visit_sessions_below(to, budget, [&](const Stored& other) {
    if (other.tokens.size() < to.depth || advance(from, other.tokens, to.depth) != to) return true;
    const size_t common = common_length(tokens, other.tokens);
    if (common <= from.depth || common >= to.depth) return true;
    middle = advance(from, tokens, common);
    put_edge(from, tokens[from.depth], middle);
    put_edge(middle, other.tokens[common], to);
    return false;
  });
  return middle;
}

void TokenIndex::add(const SessionInfo& info, std::span<const Token> tokens) {
  if (tokens.empty()) return;
  Node node = path_of(info.identity, tokens).back();
  if (node.depth < tokens.size()) {
    if (const std::optional<Node> next = edge(node, tokens[node.depth]))
      node = split(node, *next, tokens);
  }
  const Node end = advance(node, tokens, tokens.size());
  if (end != node) put_edge(node, tokens[node.depth], end);
  Bytes value;
  ByteWriter out(value);
  write_digest(session_key(info.name), out);
  archive_.index().put(key_of(end.hash, session_entry(info)), std::string(text_of(value)));
}

void TokenIndex::remove(const SessionInfo& info, std::span<const Token> tokens) {
  std::vector<Node> path = path_of(info.identity, tokens);
  if (path.back().depth != tokens.size()) return;
  Index& index = archive_.index();
  index.erase(key_of(path.back().hash, session_entry(info)));
  // A node with nothing left goes, and one with a single edge left is bridged.
  while (path.size() > 1) {
    const Node node = path.back();
    path.pop_back();
    const Token token = tokens[path.back().depth];
    const std::optional<IndexEntry> first = entry_of(node, 0);
    if (!first) {
      index.erase(key_of(path.back().hash, edge_entry(token)));
      continue;
    }
    const uint64_t only = first->key.digest().low;
    if (only >= kFirstEdge && !entry_of(node, only + 1)) {
      index.put(key_of(path.back().hash, edge_entry(token)), first->value);
      index.erase(first->key);
    }
    return;
  }
}

bool TokenIndex::is_continued(const ModelIdentity& identity, std::span<const Token> tokens) {
  const Node node = path_of(identity, tokens).back();
  return !tokens.empty() && node.depth == tokens.size() && entry_of(node, kFirstEdge).has_value();
}

std::optional<PrefixMatch> TokenIndex::search(const ModelIdentity& identity,
                                              std::span<const Token> prompt, const Usable& usable) {
  std::optional<PrefixMatch> best;
  const auto supplied = [&] { return best ? best->tokens : 0; };
  // Each walk is over sessions that share equally many tokens, so it ends at one that supplies all.
  const Visit consider = [&](const Stored& stored) {
    if (!stored.session.info.identity.is_same_model(identity)) return true;
    const uint32_t common = common_length(prompt, stored.tokens);
    const uint32_t tokens = usable(stored.session, common);
    if (tokens > supplied()) best = {.session = stored.session, .tokens = tokens};
    return tokens < common;
  };
  const std::vector<Node> path = path_of(identity, prompt);
  // Sessions that end on the prompt's path are usable whatever the model, so they have a budget of
  // their own. A session that leaves the path may not be, if its state cannot be rewound.
  int on_path = kMostCandidates;
  int off_path = kMostCandidates;
  if (const Node last = path.back(); last.depth < prompt.size()) {
    if (const std::optional<Node> next = edge(last, prompt[last.depth]))
      visit_sessions_below(*next, off_path, consider);
  }
  for (const Node node : std::views::reverse(path)) {
    if (node.depth > supplied()) visit_sessions_at(node, on_path, consider);
    if (node.depth > supplied()) visit_sessions_below(node, off_path, consider);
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
