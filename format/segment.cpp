#include "format/segment.h"

#include <algorithm>

#include "format/limits.h"

namespace kvtrie {
namespace {

// A block this large makes its fixed costs vanish, and one thread's buffers still fit the cache.
constexpr size_t kUsualBlockBytes = size_t{2} << 20;
constexpr size_t kLargestPlaneBytes = kMaxBlockBytes / 2;

enum class Against : uint8_t { kNothing, kProfile, kBase };

Coding read_coding(ByteReader& in) {
  Coding coding;
  const Against against = in.bounded(Against::kBase, "coding");
  if (against == Against::kProfile) {
    coding.profile = read_digest(in);
    coding.predictor = in.bounded(uint32_t{kMaxPredictors - 1}, "predictor");
    coding.origin.position = in.bounded(UINT32_MAX, "position");
    coding.origin.rotated = in.bounded(true, "rotation");
  }
  if (against == Against::kBase) coding.base = read_place(in);
  if (against != Against::kNothing && !coding.profile && !coding.has_base())
    in.corrupt("its coding names nothing");
  return coding;
}

}  // namespace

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
  if (coding.has_base()) {
    out.u8(static_cast<uint8_t>(Against::kBase));
    return write_place(coding.base, out);
  }
  out.u8(static_cast<uint8_t>(coding.profile ? Against::kProfile : Against::kNothing));
  if (!coding.profile) return;
  write_digest(coding.profile, out);
  out.varint(coding.predictor);
  out.varint(coding.origin.position);
  out.u8(coding.origin.rotated ? 1 : 0);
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
  segment.anchors.resize(in.bounded(segment.rows, "anchor count"));
  for (Anchor& anchor : segment.anchors) {
    anchor.row = in.bounded(segment.rows - 1, "anchor");
    anchor.probe = in.u64();
  }
  segment.coding = read_coding(in);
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
    if (shape.size_bytes() > kMaxBlockBytes) break;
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

std::vector<Band> plan_bands(std::span<const PlaneShape> planes, uint32_t rows) {
  std::vector<Band> bands;
  size_t size_bytes = 0;
  for (const PlaneShape plane : planes) {
    const size_t plane_bytes = size_t{rows} * plane.row_bytes;
    if (bands.empty() || size_bytes + plane_bytes > kUsualBlockBytes) {
      bands.emplace_back();
      size_bytes = 0;
    }
    ++bands.back().planes;
    size_bytes += plane_bytes;
  }
  return bands;
}

}  // namespace kvtrie
