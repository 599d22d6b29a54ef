#pragma once

// LMCache stores a cache as **chunks** of a fixed number of tokens, each under a key of its own. A
// **profiled chunk** is one that was coded with a profile, which it names and does not carry. It is
// a list of the codecs' blocks behind a header of some 50 bytes (spec/chunks.md).
//
// Any chunk may be the last of a prefix, and the last rows matter most. So each lossy chunk is
// coded as finely as the end of a session is.

#include "format/runtime/workers.h"
#include "tools/formats/lmcache/chunk_profile.h"

namespace kvtrie {

// A chunk's content is the keys of each layer, and then the values of each.
struct ChunkLayout {
  PlaneShape plane;
  uint32_t layers = 0;
  uint32_t rows = 0;

  size_t plane_bytes() const { return size_t{rows} * plane.row_bytes; }
  size_t size_bytes() const { return 2 * size_t{layers} * plane_bytes(); }
};

struct ChunkCoding {
  int level = 0;  // It chooses the predictor of an exact chunk.
  float kl = 0;   // A lossy chunk aims at this divergence, and an exact one has 0.
};

struct ChunkHeader {
  Digest profile;
  float kl = 0;
  KeyFit fit;
  uint64_t content_checksum = 0;
  ByteView runs;  // These are the coded rows.
};

bool is_profiled_chunk(ByteView coded);
// Throws unless `coded` begins with a sound chunk that was stored under this name.
ChunkHeader read_chunk_header(std::string_view name, ByteView coded);

// It keeps its working memory from chunk to chunk, and serves one thread.
class ProfiledChunkCoder {
 public:
  // Returns the coded chunk, which has been decoded again. It returns nothing if the profile is for
  // another shape, or the keys do not fit it at any position.
  std::optional<Bytes> encode(std::string_view name, const ChunkProfile& profile,
                              const ChunkLayout& layout, ByteView content, ChunkCoding coding);
  // Fills `content`, or throws. The header is untrusted.
  void decode(const ChunkHeader& header, const ChunkProfile& profile, const ChunkLayout& layout,
              ByteSpan content);

 private:
  // A run is consecutive rows that are coded in one way: with a part of the profile, or exactly
  // with none.
  struct Run {
    std::optional<uint32_t> part;
    uint32_t first = 0;
    uint32_t rows = 0;
  };

  // Returns whether chunks of this layout can have a profile.
  bool begin(const ChunkProfile& profile, const ChunkLayout& layout);
  PredictorRole role_of_run(const Run& run) const;
  std::vector<Run> plan_exact(uint32_t predictor) const;
  std::vector<Run> plan_lossy(std::span<const uint32_t> bases, ByteView original) const;
  void write_run(const Run& run, ByteView original, int step_level, ByteWriter& out);
  Run read_run(ByteReader& in) const;
  void decode_run(const Run& run, ByteReader& in);

  // Returns the run's rows of each of the planes in `all`. They are copied to `store` if need be.
  ByteView rows_of(const Run& run, ByteView all, Scratch<uint8_t>& store) const;

  const ChunkProfile* profile_ = nullptr;
  ChunkLayout layout_;
  SectionKind kind_;
  std::vector<PlaneShape> planes_;
  uint32_t position_ = 0;
  Workspace space_{default_kernels()};
  // These two hold a whole chunk, with planes and channels in the profile's order.
  Scratch<uint8_t> original_;
  Scratch<uint8_t> decoded_store_;
  ByteSpan decoded_;
};

}  // namespace kvtrie
