#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvtrie {

// Trees of numbered nodes below one root, in which any ancestor is found in logarithmic time. A
// node's number is greater than its parent's, so a loop over the numbers meets parents first.
class Forest {
 public:
  using Node = uint32_t;
  static constexpr Node kRoot = 0;

  Node add(Node parent);
  Node size() const { return static_cast<Node>(links_.size()); }
  Node parent(Node node) const { return links_[node].parent; }
  // Returns the number of steps from the root to the node.
  uint32_t level(Node node) const { return links_[node].level; }

  // Returns the first node, from `node` upwards, for which `reached` holds. It must hold for the
  // root, and for every ancestor of a node for which it holds.
  template <class Reached>
  Node climb(Node node, const Reached& reached) const {
    while (!reached(node)) node = reached(links_[node].jump) ? parent(node) : links_[node].jump;
    return node;
  }

  // Ranks the nodes in preorder. The functions below need this, after the last `add`.
  void rank_nodes();
  // A node's subtree has the ranks from `rank` up to `end_rank`.
  uint32_t rank(Node node) const { return links_[node].rank; }
  uint32_t end_rank(Node node) const { return links_[node].rank + links_[node].subtree_size; }
  // Returns whether `node` is `top` or lies below it.
  bool contains(Node top, Node node) const {
    return rank(top) <= rank(node) && rank(node) < end_rank(top);
  }
  Node common_ancestor(Node a, Node b) const {
    return climb(a, [&](Node above) { return contains(above, b); });
  }

 private:
  struct Links {
    Node parent = kRoot;
    Node jump = kRoot;  // A farther ancestor, as in Myers's skew-binary random-access lists.
    uint32_t level = 0;
    uint32_t rank = 0;
    uint32_t subtree_size = 1;
  };

  std::vector<Links> links_{Links()};
};

}  // namespace kvtrie
