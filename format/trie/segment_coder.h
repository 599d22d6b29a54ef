#pragma once

#include <optional>

#include "codec/model/model_forecaster.h"
#include "format/trie/block_store.h"

namespace kvtrie {

// These are the blocks `first` up to `end` of a segment, which one thread takes in order.
struct BandRun {
  size_t first;
  size_t end;
};

// This is a segment in terms of a section's planes, which must outlive it, and with its base at
// hand.
struct OpenSegment {
  OpenSegment(const Segment& segment, std::span<const PlaneShape> planes,
              std::shared_ptr<const OpenSegment> its_base);

  uint32_t rows() const { return bands.front().shape.rows; }
  // A segment that is coded against something is a chain: its blocks depend on those before.
  bool is_chain() const { return static_cast<bool>(bands.front().chain); }
  std::vector<BandRun> runs() const;
  bool is_run(const BandShape& band) const { return band.first_plane < 2 * coding.run.layers; }

  Coding coding;
  uint64_t lead;
  std::vector<BandShape> bands;
  std::shared_ptr<const OpenSegment> base;
};

// Opens the segment and any base. It reads the base's record, so only the main thread may call it.
std::shared_ptr<const OpenSegment> open_segment(Archive& archive, const Segment& segment,
                                                std::span<const PlaneShape> planes);

// Returns the blocks that decoding the segment needs beside its own, such as its predictor's and
// its base's.
std::vector<Digest> blocks_beneath(Archive& archive, const OpenSegment& segment);

// Decodes a segment's blocks, or planes, never going back. It has the workspace to itself.
class SegmentDecoder {
 public:
  // A refinement may be given a decoder of its base, in another workspace. A modelled segment needs
  // a forecaster that has the rows before it.
  SegmentDecoder(Archive& archive, const OpenSegment& segment, Workspace& space,
                 SegmentDecoder* base = nullptr, ModelForecaster* model = nullptr);

  // These return a decoded band or plane, which is valid until the next call.
  const LoadedBlock& band(size_t index);
  ByteView plane(size_t index);

  // Returns the rows from `first_row` on, in the shape of another segment's band.
  ByteView rows_for(const BandShape& other, uint32_t first_row);

 private:
  BlockAids aids_for(const BandShape& band);

  Archive& archive_;
  const OpenSegment& segment_;
  Workspace& space_;
  std::shared_ptr<const Predictor> predictor_;
  std::shared_ptr<const LoadedBasis> basis_;
  std::unique_ptr<SegmentDecoder> own_base_;
  SegmentDecoder* base_;
  ModelForecaster* model_;
  size_t next_band_ = 0;
  LoadedBlock loaded_;
};

// Stores the blocks of one of a segment's runs, in order. Their ids need not be filled in.
class SegmentEncoder {
 public:
  SegmentEncoder(ArchiveWriter& archive, const OpenSegment& segment, Effort effort,
                 Workspace& space, ModelForecaster* model = nullptr);

  // Stores the band's block, and returns its id.
  Digest store(size_t band, ByteView content, const RowSums& sums);

 private:
  ByteView base_for(const BandShape& band, ByteView content);

  ArchiveWriter& archive_;
  const OpenSegment& segment_;
  Workspace& space_;
  StoreSettings settings_;
  std::shared_ptr<const Predictor> predictor_;
  std::optional<SegmentDecoder> base_;
  ModelForecaster* model_;
  Digest chain_;
};

}  // namespace kvtrie
