#include "format/container/index.h"

#include <algorithm>

// Recursion here goes no deeper than a key has nibbles: node_of sees to it that depths rise.
// NOLINTBEGIN(misc-no-recursion)

namespace kvtrie {
namespace {

using Child = IndexNode::Child;
constexpr int kAboveRoot = -1;

// Returns the first child whose nibble is not below the key's.
std::vector<Child>::iterator place_of(IndexNode& node, const IndexKey& key) {
  return std::ranges::find_if(node.children, [&](const Child& child) {
    return child.key.nibble(node.depth) >= key.nibble(node.depth);
  });
}

Child* child_of(IndexNode& node, const IndexKey& key) {
  const auto place = place_of(node, key);
  const bool found = place != node.children.end() && place->key.common_nibbles(key) > node.depth;
  return found ? &*place : nullptr;
}

Child leaf(const IndexKey& key, std::string value) {
  return {.key = key, .is_leaf = true, .value = std::move(value), .offset = 0, .node = nullptr};
}

// Puts a node of the given depth in the child's place, with the child and `other` below it.
void fork(Child& child, size_t depth, Child other) {
  auto node = std::make_unique<IndexNode>();
  node->depth = static_cast<uint8_t>(depth);
  node->prefix = other.key;
  node->children.push_back(std::move(child));
  node->children.insert(place_of(*node, other.key), std::move(other));
  child = {
      .key = node->prefix, .is_leaf = false, .value = {}, .offset = 0, .node = std::move(node)};
}

void flush_subtree(Child& subtree, const std::function<uint64_t(const IndexNode&)>& append) {
  if (subtree.is_leaf || subtree.offset != 0) return;
  for (Child& child : subtree.node->children) flush_subtree(child, append);
  subtree.offset = append(*subtree.node);
}

}  // namespace

Index::Index(const Source* file, uint64_t root, uint64_t end, std::function<void()> on_unreadable)
    : file_(file), end_(end), on_unreadable_(std::move(on_unreadable)) {
  root_.is_leaf = false;
  root_.offset = root;
  if (root == 0) root_.node = std::make_unique<IndexNode>();
}

IndexNode& Index::node_of(Child& child, int parent_depth) {
  if (child.node) return *child.node;
  try {
    IndexNode node = read_index_node(*file_, child.offset, end_);
    const bool belongs =
        parent_depth == kAboveRoot
            ? node.depth == 0
            : node.depth > parent_depth && node.children.size() > 1 &&
                  node.prefix.common_nibbles(child.key) > static_cast<size_t>(parent_depth);
    if (!belongs)
      fail(ErrorKind::kCorrupt, "the index node at byte {} is out of place", child.offset);
    child.key = node.prefix;
    child.node = std::make_unique<IndexNode>(std::move(node));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCorrupt && on_unreadable_) on_unreadable_();
    damaged_ = damaged_ || error.kind() == ErrorKind::kCorrupt;
    throw;
  }
  return *child.node;
}

std::optional<std::string> Index::find(const IndexKey& key) {
  Child* at = &root_;
  for (int depth = kAboveRoot; at != nullptr && !at->is_leaf;) {
    IndexNode& node = node_of(*at, depth);
    depth = node.depth;
    at = child_of(node, key);
  }
  if (at == nullptr || at->key != key) return std::nullopt;
  return at->value;
}

const Child* Index::first_from(Child& subtree, int parent_depth, const IndexKey& key,
                               bool bounded) {
  if (subtree.is_leaf) return subtree.key >= key ? &subtree : nullptr;
  IndexNode& node = node_of(subtree, parent_depth);
  if (bounded && node.prefix.common_nibbles(key) < node.depth) {
    if (node.prefix < key) return nullptr;
    bounded = false;
  }
  for (auto child = bounded ? place_of(node, key) : node.children.begin();
       child != node.children.end(); ++child) {
    if (const Child* const found = first_from(*child, node.depth, key, bounded)) return found;
  }
  return nullptr;
}

std::optional<IndexEntry> Index::first_from(const IndexKey& key) {
  const Child* const found = first_from(root_, kAboveRoot, key, true);
  if (found == nullptr) return std::nullopt;
  return IndexEntry{.key = found->key, .value = found->value};
}

void Index::for_each(Child& subtree, int parent_depth,
                     const std::function<void(const IndexKey&, const std::string&)>& visit,
                     std::optional<IndexTable> only) {
  if (parent_depth != kAboveRoot && only && subtree.key.table() != *only) return;
  if (subtree.is_leaf) return visit(subtree.key, subtree.value);
  const bool was_read = subtree.node != nullptr;
  IndexNode& node = node_of(subtree, parent_depth);
  for (Child& child : node.children) for_each(child, node.depth, visit, only);
  if (!was_read) subtree.node.reset();
}

void Index::for_each(const std::function<void(const IndexKey&, const std::string&)>& visit,
                     std::optional<IndexTable> only) {
  for_each(root_, kAboveRoot, visit, only);
}

void Index::put(const IndexKey& key, std::string value) {
  if (find(key) == value) return;
  IndexNode* node = &node_of(root_, kAboveRoot);
  root_.offset = 0;
  while (Child* const child = child_of(*node, key)) {
    const size_t depth = child->is_leaf ? IndexKey::kNibbles : node_of(*child, node->depth).depth;
    const size_t common = child->key.common_nibbles(key);
    if (common < depth) return fork(*child, common, leaf(key, std::move(value)));
    if (child->is_leaf) {
      child->value = std::move(value);
      return;
    }
    child->offset = 0;
    node = child->node.get();
  }
  node->children.insert(place_of(*node, key), leaf(key, std::move(value)));
}

// The key is present, and every node on its path has been read.
void Index::erase(Child& subtree, int parent_depth, const IndexKey& key) {
  IndexNode& node = *subtree.node;
  subtree.offset = 0;
  const auto child = place_of(node, key);
  if (!child->is_leaf) erase(*child, node.depth, key);
  if (child->key == key && child->is_leaf) node.children.erase(child);
  if (parent_depth != kAboveRoot && node.children.size() == 1) {
    Child only = std::move(node.children.front());
    subtree = std::move(only);
  }
}

void Index::erase(const IndexKey& key) {
  if (find(key)) erase(root_, kAboveRoot, key);
}

uint64_t Index::flush(const std::function<uint64_t(const IndexNode&)>& append) {
  if (has_changes()) flush_subtree(root_, append);
  return root_.offset;
}

}  // namespace kvtrie

// NOLINTEND(misc-no-recursion)
