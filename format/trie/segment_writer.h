#pragma once

#include <functional>

#include "format/trie/prefix_trie.h"
#include "format/trie/section_source.h"

namespace kvtrie {

// This is a new segment, and the row of the section at which it begins.
struct NewSegment {
  Segment segment;
  uint32_t row = 0;
  Digest digest;  // its terms of the session's digest
};

// Cuts a section's new rows into segments, chooses what each is coded against, and stores their
// blocks.
class SegmentWriter {
 public:
  SegmentWriter(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
                const SectionPlan& plan);

  // Stores the blocks of the first few segments that continue the path up to `end_row`. Returns
  // those segments, which have no leads or parents yet.
  std::vector<NewSegment> store(const SectionPath& path, uint32_t end_row);
  // Stores again those blocks of a segment that are bad. The segment has the section's rows from
  // `row` on.
  void heal(const OpenSegment& segment, uint32_t row);

  // Returns whether all that the segment is coded against has good checksums.
  bool has_good_dependencies(const OpenSegment& segment);
  // Returns a segment with no base that continues the path with `rows` rows from `row` on.
  Segment plan_alone(const SectionPath& path, uint32_t row, uint32_t rows);

 private:
  struct Job {
    std::shared_ptr<const OpenSegment> open;
    BandRun run;
    size_t segment;
  };

  NewSegment plan(const SectionPath& path, uint32_t row, uint32_t end_row);
  bool can_use_base(const OpenSegment& segment, uint32_t row);
  void store_run(const OpenSegment& segment, BandRun run, uint32_t row, Workspace& space,
                 const std::function<void(size_t band, Digest id, const RowSums&)>& on_block);

  ArchiveWriter& archive_;
  Runtime& runtime_;
  SectionSource& source_;
  const SectionPlan& plan_;
  std::optional<Coding> coding_;
  std::optional<std::vector<Piece>> near_pieces_;
  GoodBlocks good_blocks_{archive_, runtime_};
};

}  // namespace kvtrie
