#pragma once

#include "tools/cli/report/trie_drawing.h"
#include "tools/library/layer_costs.h"

namespace kvtrie {

struct PageContent {
  std::string title;
  std::string summary;
  std::vector<std::pair<std::string, uint64_t>> bytes;  // by what they hold
  std::vector<TrieEdge> edges;
  std::vector<LayerCosts> costs;
  size_t most_lines = 0;  // of the trie
};

// Returns one page that has no script and loads nothing. All text is escaped here.
std::string html_page(const PageContent& content);

}  // namespace kvtrie
