#include "format/records/segment.h"

#include <algorithm>

#include "codec/lossy/lossy_coder.h"
#include "format/records/limits.h"

namespace kvtrie {
namespace {

// A block this large makes its fixed costs vanish, and one thread's buffers still fit the cache.
constexpr size_t kUsualBlockBytes = size_t{2} << 20;
constexpr size_t kLargestPlaneBytes = kMaxBlockBytes / 2;

enum class Against : uint8_t {
  kNothing,
  kProfile,
  kBase,
  kBasis,
  kBasisAndBase,
  kRun,
  kRunAndProfile
};

Against against_of(const Coding& coding) {
  if (coding.is_modelled()) return coding.profile ? Against::kRunAndProfile : Against::kRun;
  if (coding.lossy) return coding.has_base() ? Against::kBasisAndBase : Against::kBasis;
  if (coding.has_base()) return Against::kBase;
  return coding.profile ? Against::kProfile : Against::kNothing;
}

ModelRun read_run(ByteReader& in, uint32_t rows) {
  ModelRun run{.layers = in.bounded(uint32_t{kMaxSectionPlanes / 2}, "layer count"),
               .model = in.u64(),
               .earlier = read_digest(in),
               .tokens = std::vector<Token>(rows)};
  if (run.layers == 0) in.corrupt("its run has no layers");
  for (Token& token : run.tokens) token = in.bounded(Token{INT32_MAX}, "token");
  return run;
}

Coding read_coding(ByteReader& in, uint32_t rows) {
  const Against against = in.bounded(Against::kRunAndProfile, "coding");
  Coding coding{.lossy = against == Against::kBasis || against == Against::kBasisAndBase};
  if (against == Against::kProfile || against == Against::kRunAndProfile || coding.lossy) {
    coding.profile = read_digest(in);
    coding.predictor = in.bounded(uint32_t{kMaxPredictors - 1}, "predictor");
    if (!coding.profile) in.corrupt("its coding names no profile");
  }
  if (coding.profile || against == Against::kRun) {
    coding.origin.position = in.bounded(UINT32_MAX, "position");
    coding.origin.rotated = in.bounded(true, "rotation");
  }
  if (against >= Against::kRun) coding.run = read_run(in, rows);
  if (against == Against::kBase || against == Against::kBasisAndBase) {
    coding.base = read_place(in);
    if (!coding.has_base()) in.corrupt("its coding names no base");
  }
  return coding;
}

size_t source_runs(uint32_t position, uint32_t rows) {
  return rows == 0 ? 0 : (position % kSourceStride + rows + kSourceStride - 1) / kSourceStride;
}

size_t values_in_row(std::span<const PlaneShape> planes) {
  size_t values = 0;
  for (const PlaneShape plane : planes) values += plane.width();
  return values;
}

}  // namespace

void LossySource::keep_first(uint32_t position, uint32_t kept) {
  if (kept >= rows) return;
  rows = kept - std::min(kept, (position + kept) % kSourceStride);
  hashes.resize(source_runs(position, rows));
}

float read_kl(ByteReader& in) {
  const auto kl = std::bit_cast<float>(in.u32());
  if (!(kl > 0 && kl <= 0x1p30F)) in.corrupt("a divergence is out of range");
  return kl;
}

TriePlace read_place(ByteReader& in) {
  TriePlace place;
  place.rows = in.bounded(kMaxBlockRows, "row in a segment");
  if (place.rows != 0) place.segment = read_digest(in);
  return place;
}

void write_place(TriePlace place, ByteWriter& out) {
  out.varint(place.rows);
  if (place.rows != 0) write_digest(place.segment, out);
}

void write_coding(const Coding& coding, ByteWriter& out) {
  out.u8(static_cast<uint8_t>(against_of(coding)));
  if (coding.profile) {
    write_digest(coding.profile, out);
    out.varint(coding.predictor);
  }
  if (coding.profile || coding.is_modelled()) {
    out.varint(coding.origin.position);
    out.u8(coding.origin.rotated ? 1 : 0);
  }
  if (coding.is_modelled()) {
    out.varint(coding.run.layers);
    out.u64(coding.run.model);
    write_digest(coding.run.earlier, out);
    for (const Token token : coding.run.tokens) out.varint(static_cast<uint64_t>(token));
  }
  if (coding.has_base()) write_place(coding.base, out);
}

Bytes encode_segment(const Segment& segment) {
  Bytes payload;
  ByteWriter out(payload);
  write_place(segment.parent, out);
  out.varint(segment.rows);
  out.u64(segment.lead);
  out.varint(segment.bands.size());
  for (const Band& band : segment.bands) {
    out.varint(band.planes);
    write_digest(band.block, out);
  }
  out.varint(segment.anchors.size());
  for (const Anchor& anchor : segment.anchors) {
    out.varint(anchor.row);
    out.u64(anchor.probe);
  }
  write_coding(segment.coding, out);
  if (segment.coding.lossy && !segment.coding.has_base()) {
    out.u32(std::bit_cast<uint32_t>(segment.source.kl));
    out.varint(segment.source.rows);
    for (const Digest hash : segment.source.hashes) write_digest(hash, out);
  }
  return payload;
}

Segment decode_segment(ByteView payload) {
  ByteReader in(payload, "a segment");
  Segment segment;
  segment.parent = read_place(in);
  segment.rows = in.bounded(kMaxBlockRows, "row count");
  if (segment.rows == 0) in.corrupt("it has no rows");
  segment.lead = in.u64();
  segment.bands.resize(in.bounded(kMaxSectionPlanes, "block count"));
  for (Band& band : segment.bands) {
    band.planes = in.bounded(uint32_t{kMaxSectionPlanes}, "plane count");
    if (band.planes == 0) in.corrupt("a block has no planes");
    band.block = read_digest(in);
  }
  segment.anchors.resize(in.bounded(2 * segment.rows, "anchor count"));
  for (Anchor& anchor : segment.anchors) {
    anchor.row = in.bounded(segment.rows - 1, "anchor");
    anchor.probe = in.u64();
  }
  segment.coding = read_coding(in, segment.rows);
  if (segment.coding.lossy && segment.bands.size() != 1)
    in.corrupt("it is lossy, and not one block");
  if (segment.coding.lossy && !segment.coding.has_base()) {
    segment.source.kl = read_kl(in);
    segment.source.rows = in.bounded(segment.rows, "source's row count");
    segment.source.hashes.resize(source_runs(segment.coding.origin.position, segment.source.rows));
    for (Digest& hash : segment.source.hashes) hash = read_digest(in);
  }
  in.finish();
  return segment;
}

Digest edge_key(TriePlace parent, uint64_t lead) {
  Bytes bytes;
  ByteWriter out(bytes);
  write_place(parent, out);
  return digest_of(bytes, lead);
}

std::vector<BandShape> band_shapes(const Segment& segment, std::span<const PlaneShape> planes) {
  std::vector<BandShape> shapes;
  uint32_t first = 0;
  for (const Band& band : segment.bands) {
    if (band.planes > planes.size() - first) break;
    const BlockShape shape{.planes = planes.subspan(first, band.planes), .rows = segment.rows};
    if (segment.coding.lossy ? !fits_lossy_block(shape, BasisLayout::kWide)
                             : shape.size_bytes() > kMaxBlockBytes)
      break;
    shapes.push_back({.shape = shape, .first_plane = first, .block = band.block});
    first += band.planes;
  }
  if (first != planes.size() || shapes.size() != segment.bands.size()) {
    fail(ErrorKind::kCorrupt, "a segment does not fit the shape of its session");
  }
  return shapes;
}

uint32_t segment_grid(std::span<const PlaneShape> planes) {
  const size_t widest = std::ranges::max(planes, {}, &PlaneShape::row_bytes).row_bytes;
  uint32_t rows = kMaxBlockRows;
  while (rows * widest > kLargestPlaneBytes) rows /= 2;
  return rows;
}

bool fits_lossy_block(const BlockShape& shape, BasisLayout layout) {
  return shape.rows * values_in_row(shape.planes) <= max_lossy_values(layout);
}

uint32_t lossy_grid(std::span<const PlaneShape> planes, BasisLayout layout) {
  uint32_t rows = kMaxBlockRows;
  while (!fits_lossy_block({.planes = planes, .rows = rows}, layout)) rows /= 2;
  return rows;
}

std::vector<Band> plan_bands(std::span<const PlaneShape> planes, uint32_t rows, size_t cut) {
  std::vector<Band> bands;
  size_t size_bytes = 0;
  for (size_t p = 0; p < planes.size(); ++p) {
    const size_t plane_bytes = size_t{rows} * planes[p].row_bytes;
    if (p == 0 || p == cut || size_bytes + plane_bytes > kUsualBlockBytes) {
      bands.emplace_back();
      size_bytes = 0;
    }
    ++bands.back().planes;
    size_bytes += plane_bytes;
  }
  return bands;
}

}  // namespace kvtrie
