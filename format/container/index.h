#pragma once

#include <functional>
#include <optional>

#include "format/container/index_node.h"

namespace kvtrie {

struct IndexEntry {
  IndexKey key;
  std::string value;
};

// The index is an ordered map in a copy-on-write radix tree. A lookup reads one path, and a commit
// writes the paths that changed, so neither cost grows with the archive beyond a logarithm. It is
// not thread-safe.
class Index {
 public:
  Index() : Index(nullptr, 0, 0) {}
  // `on_unreadable` is called before a node is held to be damaged, and may throw instead.
  Index(const Source* file, uint64_t root, uint64_t end, std::function<void()> on_unreadable = {});

  std::optional<std::string> find(const IndexKey& key);
  // Returns the entry with the least key that is not below `key`.
  std::optional<IndexEntry> first_from(const IndexKey& key);
  // Visits the entries in order, or only those of the table `only`. `visit` must not change the
  // index. Nodes read on the way are not kept.
  void for_each(const std::function<void(const IndexKey&, const std::string&)>& visit,
                std::optional<IndexTable> only = std::nullopt);

  void put(const IndexKey& key, std::string value);
  void erase(const IndexKey& key);

  bool has_changes() const { return root_.offset == 0 && !root_.node->children.empty(); }
  // Returns whether a node could not be read. The call that met it threw.
  bool is_damaged() const { return damaged_; }

  // Passes the changed nodes to `append`, children first, which returns where it put each.
  // Returns the root's offset, or 0 for an empty index.
  uint64_t flush(const std::function<uint64_t(const IndexNode&)>& append);

 private:
  using Child = IndexNode::Child;

  IndexNode& node_of(Child& child, int parent_depth);
  const Child* first_from(Child& subtree, int parent_depth, const IndexKey& key, bool bounded);
  void for_each(Child& subtree, int parent_depth,
                const std::function<void(const IndexKey&, const std::string&)>& visit,
                std::optional<IndexTable> only);
  void erase(Child& subtree, int parent_depth, const IndexKey& key);

  const Source* file_;
  uint64_t end_;
  std::function<void()> on_unreadable_;
  Child root_;
  bool damaged_ = false;
};

}  // namespace kvtrie
