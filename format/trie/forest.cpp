#include "format/trie/forest.h"

namespace kvtrie {

Forest::Node Forest::add(Node parent) {
  const Node first = links_[parent].jump;
  const Node second = links_[first].jump;
  const bool are_equal = level(parent) - level(first) == level(first) - level(second);
  links_.push_back(
      {.parent = parent, .jump = are_equal ? second : parent, .level = level(parent) + 1});
  return size() - 1;
}

void Forest::rank_nodes() {
  for (Links& links : links_) links.subtree_size = 1;
  for (Node node = size() - 1; node != kRoot; --node)
    links_[parent(node)].subtree_size += links_[node].subtree_size;
  std::vector<uint32_t> next_rank(size(), 1);
  for (Node node = 1; node < size(); ++node) {
    links_[node].rank = next_rank[parent(node)];
    next_rank[parent(node)] += links_[node].subtree_size;
    next_rank[node] = rank(node) + 1;
  }
}

}  // namespace kvtrie
