#pragma once

#include "format/codecs/lossy/lossy_rows.h"
#include "format/trie/profile_store.h"
#include "format/trie/section_path.h"

namespace kvtrie {

// Codes a section's rows into lossy segments and refinements, and stores their blocks.
class LossyWriter {
 public:
  LossyWriter(ArchiveWriter& archive, Runtime& runtime, const LossyRows& rows,
              const LossyChoice& choice)
      : archive_(archive), runtime_(runtime), rows_(rows), choice_(choice) {}

  // Stores the blocks of the rows from `first_row` up to `end_row`, and returns their segments,
  // which have no parents yet.
  std::vector<Segment> store(uint32_t first_row, uint32_t end_row);

  // Returns how many of a session's last rows are refined.
  uint32_t refined_rows();
  // Stores refinements for the recent rows of these pieces from `first_row` on, and returns their
  // pieces, in order.
  std::vector<Piece> refine(std::span<const Piece> pieces, uint32_t first_row);

 private:
  struct Refinement {
    Segment segment;
    uint32_t row = 0;
  };

  std::shared_ptr<const LoadedBasis> basis(size_t index);
  Segment plan(size_t basis, uint32_t row, uint32_t count) const;
  // Fills in the segment's block, lead and anchors. Returns how many of its first rows equal its
  // base's, and stores it only if there are none.
  uint32_t code(Segment& segment, uint32_t row, const std::shared_ptr<const OpenSegment>& open_base,
                SegmentDecoder* base, Workspace& space);
  std::vector<Refinement> refine_piece(const Piece& piece,
                                       const std::shared_ptr<const OpenSegment>& open,
                                       uint32_t first_row, Workspace& space);

  ArchiveWriter& archive_;
  Runtime& runtime_;
  const LossyRows& rows_;
  const LossyChoice& choice_;
};

}  // namespace kvtrie
