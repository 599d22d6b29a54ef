#pragma once

// LMCache stores a cache as **chunks** of a fixed number of tokens, each under a key of its own. A
// **profiled chunk** is one that was coded with a profile, which it names and does not carry. It is
// a list of the codecs' blocks behind a header of some 50 bytes (spec/chunks.md).
//
// Any chunk may be the last of a prefix, and the last rows matter most. A session refines those,
// which would make a chunk slow to decode. So a lossy chunk has finer steps, and ends with exact
// rows.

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
  uint32_t part = 0;  // of the profile: a predictor, or the basis for all rows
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
  // A run is consecutive rows that are coded with the profile, or exactly without it.
  struct Run {
    uint32_t first = 0;
    uint32_t rows = 0;
    bool is_profiled = false;
  };

  // Returns whether the profile has a part for chunks of this layout.
  bool begin(const ChunkProfile& profile, const ChunkLayout& layout);
  void use_part(uint32_t part, KeyFit fit);
  bool is_lossy() const { return profile_->parts()[part_].role != PredictorRole::kExact; }
  std::vector<Run> plan_runs(ByteView content);
  void write_run(const Run& run, ByteView rows, int step_level, ByteWriter& out);
  // The rows that these two return are in the profile's order, and valid until the next call.
  ByteView gather(const Run& run, ByteView content);
  ByteView decode_run(const Run& run, ByteReader& in);
  void scatter(const Run& run, ByteView rows, ByteSpan content) const;
  BlockAids exact_aids(const Run& run, LayerHistory& history) const;
  // Returns where the run begins in the chunk's content, in the profile's plane with this index.
  size_t offset_of(const Run& run, size_t plane) const;

  const ChunkProfile* profile_ = nullptr;
  ChunkLayout layout_;
  SectionKind kind_;
  std::vector<PlaneShape> planes_;
  uint32_t part_ = 0;
  uint32_t position_ = 0;
  // These say where each channel of a key comes from. They are empty if the pairings agree.
  std::vector<uint32_t> to_profile_;
  std::vector<uint32_t> to_chunk_;
  Workspace space_{default_kernels()};
};

}  // namespace kvtrie
