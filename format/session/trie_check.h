#pragma once

#include "format/session/block_scan.h"
#include "format/trie/span_tree.h"

namespace kvtrie {

// Checks the rows of many sessions together. A session's digest is a sum with a term for each row,
// so the sum from the root is kept for each run of the trie, and serves every span that ends there.
// Single rows' sums are kept only for spans that begin elsewhere, as a sliding window does.
class TrieCheck {
 public:
  using Spans = std::span<const SpanTree::PlacedSpan>;

  // The tree must have been cut.
  TrieCheck(const SpanTree& tree, BlockScan& scan);

  // Asks for the rows of a section, which has that index in its layout.
  void want(size_t section, Spans spans);
  // Runs the scan, with all that was asked for.
  void run(uint64_t progress_bytes);

  // Throws if the spans have a damaged segment.
  void require_sound(Spans spans) const;
  bool has_lossy_rows(Spans spans) const;
  // Returns the section's terms of its session's digest. The scan must have decoded the blocks.
  Digest terms_of(size_t section, Spans spans) const;

 private:
  using Node = Forest::Node;
  static constexpr Node kUnwanted = UINT32_MAX;

  struct State {
    // These are the highest segments that wanted spans reach from here: any span, and one that
    // needs the sums of single rows.
    Node wanted_up_to = kUnwanted;
    Node sums_wanted_up_to = kUnwanted;
    // These are the nearest such segments, from here upwards.
    Node damaged = Forest::kRoot;
    Node lossy = Forest::kRoot;
    RowSums sums;
    // For each section that comes here from the root, this has the terms up to each run's end.
    std::map<size_t, std::vector<Digest>> terms;
  };

  bool is_summed_from_root(Spans spans, size_t index) const {
    return index == 0 && tree_.begins_at_root(spans.front());
  }
  Digest term_of(size_t section, uint32_t row, const SpanTree::Run& run, const RowSums& sums) const;
  Digest terms_up_to(size_t section, Node run) const;
  void add_sums(Node segment, const RowSums& sums);

  const SpanTree& tree_;
  BlockScan& scan_;
  std::vector<State> states_;
  size_t summed_ = 0;  // This counts the pairs of a segment and a section that have terms.
  std::mutex mutex_;
};

}  // namespace kvtrie
