#pragma once

#include "format/trie/segment_coder.h"

namespace kvtrie {

// Presents a section of a file that is being packed, as the trie sees it.
class SectionSource {
 public:
  SectionSource(const Source& file, const Section& section);

  const Section& section() const { return section_; }
  std::span<const PlaneShape> shapes() const { return shapes_; }
  uint32_t position_of(uint32_t row) const { return section_.first_position + row; }
  // Returns the number of rows from `row` up to the next position at which a segment must end.
  uint32_t rows_to_grid(uint32_t row) const;

  // Leads and probes leave V out, since a transposed V is slow to read by the row. They only find
  // candidates; whole rows decide. These three are for the main thread.
  uint64_t hash_of_keys(uint32_t row);
  std::vector<uint64_t> probes_of(uint32_t first_row, uint32_t count);
  // Returns a segment for `rows` rows from `row` on, with no parent, coding or block ids yet.
  Segment plan_segment(uint32_t row, uint32_t rows, uint64_t lead);

  // Reads a block's content, from `first_plane` and `row` on, into the workspace's `content`.
  ByteView gather(const BlockShape& shape, uint32_t first_plane, uint32_t row,
                  Workspace& space) const;

 private:
  const Source& file_;
  const Section& section_;
  std::vector<PlaneShape> shapes_;
  uint32_t grid_;
  uint64_t shape_key_;
  Scratch<uint8_t> scratch_;
};

}  // namespace kvtrie
