#pragma once

#include <vector>

#include "format/hash/digest.h"
#include "format/os/file.h"
#include "format/records/cache_layout.h"

namespace kvtrie {

// A chunk is a piece of an array, stored as one block and shared by content (spec, "Sessions").
struct Chunk {
  uint32_t size_bytes = 0;
  Digest block;

  bool operator==(const Chunk&) const = default;
};

// This gives the block shape that follows from a chunk's type and size.
class ChunkShape {
 public:
  ChunkShape(ElementType type, uint32_t size_bytes);
  BlockShape block() const { return {.planes = {&plane_, 1}, .rows = rows_}; }

 private:
  PlaneShape plane_;
  uint32_t rows_ = 1;
};

// Cuts typed arrays evenly, and plain bytes where their content says, so that an insertion moves
// no later cut. Leaves the block ids empty.
std::vector<Chunk> plan_chunks(const Source& file, const Array& array);

}  // namespace kvtrie
