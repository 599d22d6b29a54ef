#include "format/trie/section_source.h"

#include <algorithm>

#include "format/records/row_io.h"

namespace kvtrie {

SectionSource::SectionSource(const Source& file, const Section& section)
    : file_(file),
      section_(section),
      shapes_(section.plane_shapes()),
      grid_(segment_grid(shapes_)),
      shape_key_(block_id_of({.planes = shapes_, .rows = 0}, {}).low) {}

uint32_t SectionSource::rows_to_grid(uint32_t row) const {
  return std::min(grid_ - position_of(row) % grid_, section_.rows - row);
}

uint64_t SectionSource::hash_of_keys(uint32_t row) {
  uint64_t hash = shape_key_;
  for (const Plane& plane : section_.planes) {
    if (plane.role == PlaneRole::kValue) continue;
    const ByteSpan bytes = scratch_.take(plane.shape.row_bytes);
    gather_rows(file_, section_, plane, row, bytes);
    hash = checksum_of(bytes, hash);
  }
  return hash;
}

// Probes are taken from the deepest K, which depends most on what came before.
std::vector<uint64_t> SectionSource::probes_of(uint32_t first_row, uint32_t count) {
  const auto last_key =
      std::find_if(section_.planes.rbegin(), std::prev(section_.planes.rend()),
                   [](const Plane& plane) { return plane.role != PlaneRole::kValue; });
  const size_t row_bytes = last_key->shape.row_bytes;
  const ByteSpan rows = scratch_.take(count * row_bytes);
  gather_rows(file_, section_, *last_key, first_row, rows);
  std::vector<uint64_t> probes(count);
  for (uint32_t i = 0; i < count; ++i) {
    probes[i] = checksum_of(rows.subspan(i * row_bytes, row_bytes),
                            shape_key_ + position_of(first_row + i));
  }
  return probes;
}

Segment SectionSource::plan_segment(uint32_t row, uint32_t rows, uint64_t lead) {
  Segment segment{.rows = rows, .lead = lead, .bands = plan_bands(shapes_, rows)};
  if (!section_.sliding) return segment;
  const std::vector<uint64_t> probes = probes_of(row, rows);
  for (uint32_t i = 0; i < rows; ++i) {
    if (i == 0 || i == rows - 1 || position_of(row + i) % kAnchorStride == 0) {
      segment.anchors.push_back({.row = i, .probe = probes[i]});
    }
  }
  return segment;
}

ByteView SectionSource::gather(const BlockShape& shape, uint32_t first_plane, uint32_t row,
                               Workspace& space) const {
  const ByteSpan content = space.content.take(shape.size_bytes());
  for (size_t p = 0, at = 0; p < shape.planes.size(); at += shape.plane_bytes(p++)) {
    gather_rows(file_, section_, section_.planes[first_plane + p], row,
                content.subspan(at, shape.plane_bytes(p)));
  }
  return content;
}

}  // namespace kvtrie
