#include "format/session/token_index.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "format/session/token_keys.h"
#include "format/trie/span_tree.h"

namespace kvtrie {
namespace {

// A node is sought from the root alone for this many edges, which is as far as most paths go. After
// that, each edge is followed by a few tries from the end, as a turn has many tokens.
constexpr int kEdgesBeforeTries = 16;
constexpr int kTriesForEachEdge = 4;
// This entry is present unless the index was rebuilt and this table not yet filled again.
const IndexKey kCompleteMark(IndexTable::kTokens, {});  // NOLINT(*-throwing-static-initialization)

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
      archive_.index().find(token_key(from.hash, edge_entry(token)));
  if (!value) return std::nullopt;
  return read_edge(from.depth, *value);
}

void TokenIndex::put_edge(Node from, Token token, Node to) {
  Bytes value;
  ByteWriter out(value);
  out.varint(to.depth);
  out.u64(to.hash);
  archive_.index().put(token_key(from.hash, edge_entry(token)), std::string(text_of(value)));
}

std::optional<IndexEntry> TokenIndex::entry_of(Node node, uint64_t from) {
  std::optional<IndexEntry> entry = archive_.index().first_from(token_key(node.hash, from));
  if (entry && entry->key <= token_key(node.hash, edge_entry(-1))) return entry;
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
  archive_.index().put(token_key(end.hash, session_entry(info)), std::string(text_of(value)));
}

void TokenIndex::remove(const SessionInfo& info, std::span<const Token> tokens) {
  Node node = follow(info.identity, tokens);
  if (node.depth != tokens.size()) return;
  Index& index = archive_.index();
  index.erase(token_key(node.hash, session_entry(info)));
  // A node with nothing left goes, and one with a single edge left is bridged.
  while (node.depth != 0) {
    const Node parent = deepest_node(node.depth - 1);
    if (edge_onwards(parent) != node) return;
    const IndexKey link = token_key(parent.hash, edge_entry(tokens[parent.depth]));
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

}  // namespace kvtrie
