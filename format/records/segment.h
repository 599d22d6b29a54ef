#pragma once

#include <vector>

#include "codec/block_aids.h"
#include "codec/block_shape.h"
#include "codec/lossy/basis_layout.h"
#include "codec/model/weights.h"
#include "format/hash/digest.h"

namespace kvtrie {

// A place in the trie is the point after the first `rows` rows of a segment. The root has no
// segment.
struct TriePlace {
  Digest segment;
  uint32_t rows = 0;

  bool operator==(const TriePlace&) const = default;
};

// A band is the block that holds a segment's rows in the next `planes` planes.
struct Band {
  uint32_t planes = 0;
  Digest block;
};

// Anchors let a sliding window that begins inside a segment find it. The writer sets one at the
// first and the last row, and at each position that is a multiple of the stride.
constexpr uint32_t kAnchorStride = 8;

struct Anchor {
  uint32_t row = 0;
  uint64_t probe = 0;
};

// This describes the run of the model that predicts a segment's first layers. Its rows are their
// base.
struct ModelRun {
  uint32_t layers = 0;  // 0 if there is no run
  uint64_t model = 0;   // its identity's key
  Digest earlier;       // the digest of the rows before the segment, which the run attends to
  std::vector<Token> tokens;
};

// A coding says what a segment's blocks are coded against: a profile's predictor, a base, or
// nothing. A lossy segment has a basis of the profile for its predictor, and with a base too it is
// a **refinement**. A **modelled** one has a run, and may have a predictor for its other layers.
struct Coding {
  Digest profile;
  uint32_t predictor = 0;
  RowOrigin origin;
  TriePlace base;  // after the base's row that goes with this segment's first
  bool lossy = false;
  ModelRun run;

  bool is_modelled() const { return run.layers != 0; }
  bool has_base() const { return base.rows != 0; }
  bool refines() const { return lossy && has_base(); }
  // Returns the coding of a segment that begins `rows` positions later. This one must have no base
  // and no run.
  Coding moved_by(uint32_t rows) const {
    Coding moved = *this;
    if (profile) moved.origin.position += rows;
    return moved;
  }
};

void write_coding(const Coding& coding, ByteWriter& out);

// A lossy segment's source is hashed in runs that end at multiples of this position.
constexpr uint32_t kSourceStride = 16;

// This records what a lossy segment was made from, so that it is found when those rows are packed
// again.
struct LossySource {
  float kl = 0;       // that it was coded for
  uint32_t rows = 0;  // that the hashes cover
  std::vector<Digest> hashes;

  // Drops the hashes that do not lie within the first `kept` rows of the segment, which begins at
  // `position`.
  void keep_first(uint32_t position, uint32_t kept);
};

float read_kl(ByteReader& in);

// A segment is a node of the trie (spec, "Segments"). Its id is the digest of its payload, so no
// chain of parents can close on itself.
struct Segment {
  TriePlace parent;
  uint32_t rows = 0;
  uint64_t lead = 0;  // a hash of the first row, which tells siblings apart; 0 if unknown
  std::vector<Band> bands;
  std::vector<Anchor> anchors;
  Coding coding;
  LossySource source;  // if it is lossy, and no refinement
};

Bytes encode_segment(const Segment& segment);
Segment decode_segment(ByteView payload);

// These return the index's keys for the child of `parent` with this lead, and for an anchor.
Digest edge_key(TriePlace parent, uint64_t lead);
inline Digest anchor_key(uint64_t probe) { return {.low = 0, .high = probe}; }

TriePlace read_place(ByteReader& in);
void write_place(TriePlace place, ByteWriter& out);

// This describes one block of a segment, in terms of a section's planes.
struct BandShape {
  BlockShape shape;
  uint32_t first_plane = 0;
  Digest block;
  Digest chain;  // what else its id depends on; OpenSegment fills it in
};

// Returns the shapes of the segment's bands. Throws unless they cover exactly these planes, in
// blocks of a lawful size.
std::vector<BandShape> band_shapes(const Segment& segment, std::span<const PlaneShape> planes);

// These are the writer's choices, on which no reader relies. Segments end where the position is a
// multiple of segment_grid, so that sessions cut their blocks alike. plan_bands leaves the block
// ids empty, and begins a block at the plane `cut`.
uint32_t segment_grid(std::span<const PlaneShape> planes);
uint32_t lossy_grid(std::span<const PlaneShape> planes, BasisLayout layout);
bool fits_lossy_block(const BlockShape& shape, BasisLayout layout);
std::vector<Band> plan_bands(std::span<const PlaneShape> planes, uint32_t rows, size_t cut = 0);

}  // namespace kvtrie
