#pragma once

#include "format/trie/section_source.h"

namespace kvtrie {

// This holds what the trie needs to know of each row of a section that is being stored lossily.
class LossyRows {
 public:
  LossyRows(const SectionSource& source, const Basis& basis, Runtime& runtime);

  const SectionSource& source() const { return source_; }
  uint32_t grid() const { return grid_; }
  // Returns each row's sum over all the planes.
  std::span<const Digest> sums() const { return sums_; }

  // Sinks are stored exactly, and so are rows that the basis was not made for.
  bool is_exact(uint32_t row) const { return exact_[row]; }
  // Returns the first later row that is stored the other way, or the end.
  uint32_t end_of_run(uint32_t row) const;

  // Returns the number of rows up to the next position that ends a hashed run of the source.
  uint32_t rows_to_stride(uint32_t row) const {
    return kSourceStride - source_.position_of(row) % kSourceStride;
  }
  Digest source_hash(uint32_t row, uint32_t count) const;
  // Returns a lead or a probe for a decoded row with this sum that stands for `row`.
  uint64_t key_of(uint32_t row, Digest sum) const;

 private:
  const SectionSource& source_;
  uint32_t grid_;
  RowSums sums_;
  std::vector<bool> exact_;
};

// Returns whether the section's row `row`, which follows `place`, is what a lossy segment that
// hangs there decodes to, and not what that segment was made from. No block is read.
bool goes_on_with_decoded_rows(Archive& archive, Runtime& runtime, const SectionSource& source,
                               TriePlace place, uint32_t row);

}  // namespace kvtrie
