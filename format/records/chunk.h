#pragma once

#include <optional>
#include <vector>

#include "codec/state/matrix_shape.h"
#include "format/hash/digest.h"
#include "format/os/file.h"
#include "format/records/cache_layout.h"

namespace kvtrie {

// This says how a chunk of a recurrent state is coded (spec, "Chunks of states").
struct StateCoding {
  MatrixShape shape;
  StateMethod method = StateMethod::kExact;
  Digest base;  // This is the block of an exact chunk of the same size and shape, if it has a base.
  // A lossy chunk knows the divergence that it was coded for, and the id that its original would
  // have as a plain chunk.
  float kl = 0;
  Digest source;

  // Returns the link in its block's id, so that blocks with one id decode in one way.
  Digest link() const;
  bool operator==(const StateCoding&) const = default;
};

// A chunk is a piece of an array, stored as one block and shared by content (spec, "Sessions").
struct Chunk {
  uint32_t size_bytes = 0;
  Digest block;
  std::optional<StateCoding> state;  // Without this it is a plain chunk, with an exact block.

  // Returns the link in its block's id, which is empty for a plain chunk.
  Digest link() const { return state ? state->link() : Digest(); }
  bool is_lossy() const { return state && state->method == StateMethod::kLossy; }
  // Returns the chunk that it is predicted from, if there is one.
  std::optional<Chunk> base() const;
  // Returns the blocks that decoding it reads.
  std::vector<Digest> blocks() const;
  bool operator==(const Chunk&) const = default;
};

// These are for a chunk in a session's record. At most `most_bytes` of its array are left.
void write_chunk(const Chunk& chunk, ByteWriter& out);
Chunk read_chunk(ByteReader& in, ElementType type, uint64_t most_bytes);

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

// Cuts a binary32 array into whole matrices of a valid shape. Values after the last whole row get a
// plain chunk.
std::vector<Chunk> plan_state_chunks(const Array& array, MatrixShape shape);

}  // namespace kvtrie
