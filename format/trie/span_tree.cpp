#include "format/trie/span_tree.h"

#include <algorithm>
#include <ranges>

#include "format/records/content_hash.h"

namespace kvtrie {

SpanTree::Kind& SpanTree::kind_of(const Shapes& shapes) {
  Kind& kind = kinds_[block_id_of({.planes = shapes, .rows = 0}, {})];
  if (kind.shapes.empty()) kind.shapes = shapes;
  return kind;
}

// Adds the segment and its ancestors. One whose parent is damaged hangs from the root, as the spans
// that do not reach above it are still whole.
SpanTree::Node SpanTree::node_of(Digest id, Kind& kind) {
  std::vector<std::pair<Digest, Entry>> unknown;
  for (Digest next = id; kind.nodes.try_emplace(next, Forest::kRoot).second;) {
    // A writer uses a segment in one shape, so there are fewer entries than the file could have
    // records. A hostile archive could otherwise multiply its segments by its shapes.
    if (entries_.size() + unknown.size() > archive_.size_bytes() / kRecordHeaderBytes) {
      fail(ErrorKind::kUnsupported, "{} uses its segments in more shapes than can be checked",
           archive_.path().string());
    }
    Entry& entry = unknown.emplace_back(next, Entry{.id = next, .shapes = &kind.shapes}).second;
    entry.damage = damage_in([&] { entry.segment = archive_.read_segment(next); });
    if (!entry.segment || entry.segment->parent.rows == 0) break;
    next = entry.segment->parent.segment;
  }
  for (auto& [its_id, entry] : std::views::reverse(unknown)) {
    Node parent = Forest::kRoot;
    if (entry.segment) entry.cuts.push_back(entry.segment->rows);
    if (const TriePlace place = entry.segment ? entry.segment->parent : TriePlace();
        place.rows != 0) {
      const Node found = kind.nodes.at(place.segment);
      if (Entry& above = entries_[found]; above.segment && place.rows <= above.segment->rows) {
        parent = found;
        entry.rows_above = above.rows_above + place.rows;
        above.cuts.push_back(place.rows);
      } else {
        entry.damage = above.segment ? std::string(kSpanEndsOutside) : above.damage;
      }
    }
    kind.nodes[its_id] = segments_.add(parent);
    entries_.push_back(std::move(entry));
  }
  return kind.nodes.at(id);
}

std::vector<SpanTree::PlacedSpan> SpanTree::add(const Session& session, size_t section) {
  Kind& kind = kind_of(session.layout.sections[section].plane_shapes());
  std::vector<PlacedSpan> placed;
  size_t pieces = 0;
  for (const Span& span : session.spans[section]) {
    if (span.end.rows == 0) fail(ErrorKind::kCorrupt, "{}", kSpanTooLong);
    const Node bottom = node_of(span.end.segment, kind);
    Entry& last = entries_[bottom];
    if (!last.segment) fail(ErrorKind::kCorrupt, "{}", last.damage);
    if (span.end.rows > last.segment->rows) fail(ErrorKind::kCorrupt, "{}", kSpanEndsOutside);
    const uint64_t path_rows = last.rows_above + span.end.rows;
    const uint64_t rows_above = path_rows - std::min<uint64_t>(span.rows, path_rows);
    const Node top =
        segments_.climb(bottom, [&](Node node) { return entries_[node].rows_above <= rows_above; });
    pieces += segments_.level(bottom) - segments_.level(top) + 1;
    if (pieces > kMaxSegmentsInSection) refuse_piece_count(archive_);
    Entry& first = entries_[top];
    if (span.rows > path_rows)
      fail(ErrorKind::kCorrupt, "{}", first.damage.empty() ? kSpanTooLong : first.damage);
    const auto begin = static_cast<uint32_t>(rows_above - first.rows_above);
    if (begin != 0) first.cuts.push_back(begin);
    last.cuts.push_back(span.end.rows);
    placed.push_back({.top = top, .begin = begin, .bottom = bottom, .end = span.end.rows});
  }
  return placed;
}

void SpanTree::add_bases() {
  for (Node node = 1; node < segments_.size(); ++node) {
    Entry& entry = entries_[node];
    if (!entry.segment || !entry.segment->coding.has_base()) continue;
    const TriePlace place = entry.segment->coding.base;
    const Node found = node_of(place.segment, kind_of(*entry.shapes));
    const Segment* const base = entries_[found].segment.get();
    if (base != nullptr && !base->coding.has_base() &&
        place.rows - 1 + entry.segment->rows <= base->rows)
      entry.base = found;
  }
  for (const Entry& entry : entries_) {
    if (entry.base == Forest::kRoot) continue;
    const uint32_t offset = entry.segment->coding.base.rows - 1;
    std::vector<uint32_t>& cuts = entries_[entry.base].cuts;
    if (offset != 0) cuts.push_back(offset);
    for (const uint32_t cut : entry.cuts) cuts.push_back(offset + cut);
  }
}

void SpanTree::cut() {
  for (Node node = 1; node < segments_.size(); ++node) {
    Entry& entry = entries_[node];
    std::ranges::sort(entry.cuts);
    entry.cuts.erase(std::ranges::unique(entry.cuts).begin(), entry.cuts.end());
    entry.first_run = run_tree_.size();
    const Node parent = segments_.parent(node);
    Node above = parent == Forest::kRoot ? parent : run_at(parent, entry.segment->parent.rows - 1);
    uint32_t begin = 0;
    for (const uint32_t end : entry.cuts) {
      above = run_tree_.add(above);
      runs_.push_back({.segment = node, .begin = std::exchange(begin, end), .end = end});
    }
  }
  run_tree_.rank_nodes();
}

SpanTree::Node SpanTree::run_at(Node segment, uint32_t row) const {
  const Entry& holder = entries_[segment];
  return holder.first_run +
         static_cast<Node>(std::ranges::upper_bound(holder.cuts, row) - holder.cuts.begin());
}

}  // namespace kvtrie
