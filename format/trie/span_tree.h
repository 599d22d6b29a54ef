#pragma once

// The saved turns of a conversation lie on one path of the trie, so following each session's spans
// by itself takes time with the square of the turns. SpanTree serves the work that concerns many
// sessions: it reads each segment's record once, and places a span by its two ends. It then cuts
// the segments into runs, wherever a span begins or ends or the trie branches, so that all rows of
// a run belong to the same spans.

#include <deque>
#include <map>

#include "format/trie/forest.h"
#include "format/trie/section_path.h"

namespace kvtrie {

class SpanTree {
 public:
  using Node = Forest::Node;

  // An entry is a segment, as sections of one shape use it.
  struct Entry {
    Digest id;
    std::shared_ptr<const Segment> segment;  // This is null if its record is damaged.
    std::string damage;                      // This says why it, or else its parent, is missing.
    const std::vector<PlaneShape>* shapes = nullptr;
    uint64_t rows_above = 0;
    Node base = Forest::kRoot;   // `add_bases` sets this, if the segment has a base that fits it.
    std::vector<uint32_t> cuts;  // Its runs end at these rows.
    Node first_run = Forest::kRoot;
  };
  // A span reaches from the row `begin` of the segment `top` to the row `end` of `bottom`.
  struct PlacedSpan {
    Node top = Forest::kRoot;
    uint32_t begin = 0;
    Node bottom = Forest::kRoot;
    uint32_t end = 0;
  };
  struct Run {
    Node segment = Forest::kRoot;
    uint32_t begin = 0;
    uint32_t end = 0;
  };

  explicit SpanTree(Archive& archive) : archive_(archive) {}

  // Returns the section's spans, in order. It throws whenever pieces_of would.
  std::vector<PlacedSpan> add(const Session& session, size_t section);
  // Adds the bases of near-copies and refinements, and cuts them where those are cut.
  void add_bases();
  // Makes the runs. Nothing can be added afterwards.
  void cut();

  const Forest& segments() const { return segments_; }
  const Entry& entry(Node segment) const { return entries_[segment]; }
  const Forest& runs() const { return run_tree_; }
  const Run& run(Node node) const { return runs_[node]; }
  // Returns the run that has this row of the segment.
  Node run_at(Node segment, uint32_t row) const;
  Node first_run(const PlacedSpan& span) const { return run_at(span.top, span.begin); }
  Node last_run(const PlacedSpan& span) const { return run_at(span.bottom, span.end - 1); }
  bool begins_at_root(const PlacedSpan& span) const {
    return span.begin == 0 && segments_.level(span.top) == 1;
  }

 private:
  using Shapes = std::vector<PlaneShape>;
  struct Kind {
    Shapes shapes;
    std::unordered_map<Digest, Node, DigestHash> nodes;
  };

  Kind& kind_of(const Shapes& shapes);
  Node node_of(Digest id, Kind& kind);

  Archive& archive_;
  std::map<Digest, Kind> kinds_;
  Forest segments_;
  std::deque<Entry> entries_{Entry()};
  Forest run_tree_;
  std::vector<Run> runs_{Run()};
};

}  // namespace kvtrie
