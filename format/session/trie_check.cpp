#include "format/session/trie_check.h"

#include <algorithm>

namespace kvtrie {
namespace {

// A window's rows recur in each of a slot's checkpoints, of which llama-server keeps 32 by default.
// Far more would let a small, hostile archive take much memory.
constexpr size_t kMostSectionsPerSegment = 256;

}  // namespace

TrieCheck::TrieCheck(const SpanTree& tree, BlockScan& scan)
    : tree_(tree), scan_(scan), states_(tree.segments().size()) {}

void TrieCheck::want(size_t section, Spans spans) {
  for (size_t s = 0; s < spans.size(); ++s) {
    State& last = states_[spans[s].bottom];
    last.wanted_up_to = std::min(last.wanted_up_to, spans[s].top);
    if (!is_summed_from_root(spans, s)) {
      last.sums_wanted_up_to = std::min(last.sums_wanted_up_to, spans[s].top);
      continue;
    }
    Node node = spans[s].bottom;
    while (node != Forest::kRoot &&
           states_[node].terms.try_emplace(section, tree_.entry(node).cuts.size()).second) {
      node = tree_.segments().parent(node);
      if (++summed_ > kMostSectionsPerSegment * states_.size())
        fail(ErrorKind::kUnsupported,
             "the sessions use their segments in more sections than can be checked");
    }
  }
}

// The run begins at `row` of the section, and `sums` are those of its segment.
Digest TrieCheck::term_of(size_t section, uint32_t row, const SpanTree::Run& run,
                          const RowSums& sums) const {
  const Segment& segment = *tree_.entry(run.segment).segment;
  const uint32_t count = run.end - run.begin;
  return segment.coding.lossy ? lossy_rows_term(section, row, segment.lead, run.begin, count)
                              : rows_term(section, row, std::span(sums).subspan(run.begin, count));
}

void TrieCheck::add_sums(Node segment, const RowSums& sums) {
  const SpanTree::Entry& entry = tree_.entry(segment);
  State& state = states_[segment];
  for (auto& [section, terms] : state.terms) {
    for (Node r = 0; r < terms.size(); ++r) {
      const SpanTree::Run& run = tree_.run(entry.first_run + r);
      const Digest term =
          term_of(section, static_cast<uint32_t>(entry.rows_above + run.begin), run, sums);
      const std::scoped_lock lock(mutex_);
      terms[r] += term;
    }
  }
  if (state.sums_wanted_up_to == kUnwanted) return;
  const std::scoped_lock lock(mutex_);
  state.sums.resize(sums.size());
  for (size_t row = 0; row < sums.size(); ++row) state.sums[row] += sums[row];
}

Digest TrieCheck::terms_up_to(size_t section, Node run) const {
  if (run == Forest::kRoot) return {};
  const Node segment = tree_.run(run).segment;
  return states_[segment].terms.at(section)[run - tree_.entry(segment).first_run];
}

void TrieCheck::run(uint64_t progress_bytes) {
  const Forest& segments = tree_.segments();
  for (Node node = segments.size() - 1; node != Forest::kRoot; --node) {
    for (Node State::* const limit : {&State::wanted_up_to, &State::sums_wanted_up_to}) {
      Node& above = states_[segments.parent(node)].*limit;
      if (states_[node].*limit < node) above = std::min(above, states_[node].*limit);
    }
  }
  for (Node node = 1; node < segments.size(); ++node) {
    if (states_[node].wanted_up_to != kUnwanted)
      scan_.add_segment(node, *tree_.entry(node).segment, *tree_.entry(node).shapes);
  }
  scan_.run(progress_bytes, std::bind_front(&TrieCheck::add_sums, this));
  for (Node node = 1; node < segments.size(); ++node) {
    const SpanTree::Entry& entry = tree_.entry(node);
    State& state = states_[node];
    if (state.wanted_up_to == kUnwanted) continue;
    const State& above = states_[segments.parent(node)];
    state.damaged = scan_.damage_of(node) != nullptr ? node : above.damaged;
    state.lossy = entry.segment->coding.lossy ? node : above.lossy;
    if (entry.segment->coding.lossy) add_sums(node, {});
    for (auto& [section, terms] : state.terms) {
      Digest total = terms_up_to(section, tree_.runs().parent(entry.first_run));
      for (Digest& term : terms) term = total += term;
    }
  }
}

// An ancestor of a span's last segment lies within the span unless its number is below the first's.
void TrieCheck::require_sound(Spans spans) const {
  for (const SpanTree::PlacedSpan& span : spans) {
    if (const Node damaged = states_[span.bottom].damaged; damaged >= span.top)
      fail(ErrorKind::kCorrupt, "{}", *scan_.damage_of(damaged));
  }
}

bool TrieCheck::has_lossy_rows(Spans spans) const {
  return std::ranges::any_of(spans, [&](const SpanTree::PlacedSpan& span) {
    return states_[span.bottom].lossy >= span.top;
  });
}

Digest TrieCheck::terms_of(size_t section, Spans spans) const {
  Digest digest;
  uint64_t first_row = 0;
  for (size_t s = 0; s < spans.size(); ++s) {
    const SpanTree::PlacedSpan& span = spans[s];
    const uint64_t rows_above = tree_.entry(span.top).rows_above + span.begin;
    if (is_summed_from_root(spans, s)) {
      digest += terms_up_to(section, tree_.last_run(span));
    } else {
      const Node first = tree_.first_run(span);
      for (Node node = tree_.last_run(span); node >= first; node = tree_.runs().parent(node)) {
        const SpanTree::Run& run = tree_.run(node);
        const uint64_t row =
            first_row + tree_.entry(run.segment).rows_above + run.begin - rows_above;
        digest += term_of(section, static_cast<uint32_t>(row), run, states_[run.segment].sums);
      }
    }
    first_row += tree_.entry(span.bottom).rows_above + span.end - rows_above;
  }
  return digest;
}

}  // namespace kvtrie
