#include "format/records/cache_layout.h"

#include <algorithm>

#include "format/records/features.h"
#include "format/records/limits.h"

namespace kvtrie {
namespace {

enum class Arrangement : uint8_t { kByRow, kTransposed, kByHead };

void require(bool holds, std::string_view rule) {
  if (!holds) fail(ErrorKind::kCorrupt, "a layout is malformed: {}", rule);
}

void check_order(const Section& section) {
  std::vector<CellRun> runs = section.order;
  const auto tiles = [&](auto start) {
    uint64_t next = 0;
    for (const CellRun& run : runs) {
      if (run.count == 0 || run.*start != next) return false;
      next += run.count;
    }
    return next == section.rows;
  };
  require(tiles(&CellRun::first_row), "the runs of cells do not cover the rows");
  std::ranges::sort(runs, {}, &CellRun::first_cell);
  require(tiles(&CellRun::first_cell), "the runs of cells overlap");
}

void check_section(const Section& section) {
  require(section.rows <= kMaxRows, "a section has too many rows");
  require(!section.planes.empty() && section.planes.size() <= kMaxSectionPlanes,
          "a section has no planes or too many");
  check_order(section);
  for (const Plane& plane : section.planes) {
    const PlaneShape shape = plane.shape;
    require(shape.row_bytes != 0 && shape.row_bytes <= kMaxRowBytes &&
                shape.row_bytes % traits(shape.type).unit_bytes == 0,
            "a row has an impossible size");
    require(!plane.transposed || !is_quantised(shape.type), "a quantised plane is transposed");
    require(plane.heads == 0 ||
                (!plane.transposed && plane.head_stride <= kMaxSourceBytes / plane.heads &&
                 shape.row_bytes / traits(shape.type).unit_bytes % plane.heads == 0),
            "a plane has impossible heads");
  }
}

std::vector<Extent> extents_of(const CacheLayout& layout) {
  std::vector<Extent> extents;
  size_t runs = 0;
  for (const Section& section : layout.sections) {
    check_section(section);
    runs += section.order.size();
    for (const Plane& plane : section.planes) {
      const uint64_t size_bytes = uint64_t{section.rows} * plane.shape.row_bytes;
      const uint32_t parts =
          plane.heads * plane.head_stride == size_bytes ? 1 : std::max(plane.heads, 1U);
      require(extents.size() + parts <= kMaxExtents, "it has too many parts");
      for (uint32_t part = 0; part < parts; ++part)
        extents.push_back({plane.offset + part * plane.head_stride, size_bytes / parts});
    }
  }
  for (const Table& table : layout.tables) {
    require(table.records <= kMaxRows && table.words <= kMaxTableWords &&
                table.token_word < table.words,
            "a table has an impossible shape");
    extents.push_back({table.offset, uint64_t{table.records} * table.words * 4});
  }
  for (const Array& array : layout.arrays) {
    require(!is_quantised(array.type) && array.size_bytes % traits(array.type).unit_bytes == 0,
            "an array has an impossible type or size");
    extents.push_back({array.offset, array.size_bytes});
  }
  require(layout.sections.size() <= kMaxSections && extents.size() <= kMaxExtents &&
              runs <= kMaxCellRuns,
          "it has too many parts");
  return extents;
}

// Counts come out of budgets for the whole layout, so that no product of them is large.
struct Budget {
  size_t extents = kMaxExtents;
  size_t runs = kMaxCellRuns;
};

size_t take_count(ByteReader& in, size_t& budget, std::string_view field) {
  const size_t count = in.bounded(std::min(budget, in.remaining()), field);
  budget -= count;
  return count;
}

Section read_section(ByteReader& in, Budget& budget) {
  Section section;
  section.rows = in.bounded(kMaxRows, "row count");
  section.first_position = in.bounded(uint32_t{INT32_MAX}, "first position");
  section.sliding = in.bounded(true, "sliding flag");
  section.planes.resize(take_count(in, budget.extents, "plane count"));
  for (Plane& plane : section.planes) {
    plane.shape.type = read_element_type(in, "element type");
    plane.shape.row_bytes = in.bounded(kMaxRowBytes, "row size");
    plane.role = in.bounded(PlaneRole::kValue, "role");
    const Arrangement arrangement = in.bounded(Arrangement::kByHead, "arrangement");
    plane.transposed = arrangement == Arrangement::kTransposed;
    if (arrangement != Arrangement::kByHead) continue;
    plane.heads = in.bounded(kMaxRowBytes, "head count");
    require(plane.heads != 0, "a plane has impossible heads");
    plane.head_stride = in.bounded(kMaxSourceBytes, "stride");
    plane.layer = in.bounded(UINT32_MAX, "layer");
  }
  for (Plane& plane : section.planes) plane.offset = in.bounded(kMaxSourceBytes, "offset");
  section.order.resize(take_count(in, budget.runs, "count of runs"));
  uint32_t row = 0;
  for (CellRun& run : section.order) {
    run.first_row = row;
    run.first_cell = in.bounded(section.rows, "cell");
    run.count = in.bounded(section.rows - row, "length of a run");
    row += run.count;
  }
  return section;
}

void write_section(const Section& section, ByteWriter& out) {
  out.varint(section.rows);
  out.varint(section.first_position);
  out.u8(section.sliding ? 1 : 0);
  out.varint(section.planes.size());
  for (const Plane& plane : section.planes) {
    out.u8(static_cast<uint8_t>(plane.shape.type));
    out.varint(plane.shape.row_bytes);
    out.u8(static_cast<uint8_t>(plane.role));
    out.u8(static_cast<uint8_t>(plane.heads != 0   ? Arrangement::kByHead
                                : plane.transposed ? Arrangement::kTransposed
                                                   : Arrangement::kByRow));
    if (plane.heads == 0) continue;
    for (const uint64_t field : {uint64_t{plane.heads}, plane.head_stride, uint64_t{plane.layer}})
      out.varint(field);
  }
  for (const Plane& plane : section.planes) out.varint(plane.offset);
  out.varint(section.order.size());
  for (const CellRun& run : section.order) {
    out.varint(run.first_cell);
    out.varint(run.count);
  }
}

}  // namespace

std::vector<PlaneShape> Section::plane_shapes() const {
  std::vector<PlaneShape> shapes;
  shapes.reserve(planes.size());
  for (const Plane& plane : planes) shapes.push_back(plane.shape);
  return shapes;
}

uint64_t Section::row_bytes() const {
  uint64_t total = 0;
  for (const Plane& plane : planes) total += plane.shape.row_bytes;
  return total;
}

std::vector<CellRun> cells_in_order(uint32_t count) {
  if (count == 0) return {};
  return {{.first_row = 0, .first_cell = 0, .count = count}};
}

Section token_section(uint64_t offset, uint32_t count) {
  const Plane plane{.shape = {.type = ElementType::kI32, .row_bytes = sizeof(Token)},
                    .offset = offset};
  return {.rows = count, .planes = {plane}, .order = cells_in_order(count)};
}

CacheLayout opaque_layout(uint64_t size_bytes) {
  CacheLayout layout;
  layout.size_bytes = size_bytes;
  layout.arrays.push_back({.offset = 0, .size_bytes = size_bytes, .type = ElementType::kBytes});
  return layout;
}

std::vector<Extent> gaps_of(const CacheLayout& layout) {
  std::vector<Extent> extents = extents_of(layout);
  if (layout.has_tokens) {
    require(!layout.sections.empty(), "the token list is missing");
    const Section& first = layout.sections.front();
    require(first == token_section(first.planes.front().offset, first.rows),
            "the token list has the wrong shape");
    if (layout.has_detached_tokens()) extents.erase(extents.begin());
  }
  std::erase_if(extents, [](Extent extent) { return extent.size_bytes == 0; });
  extents.push_back({layout.size_bytes, 0});
  std::ranges::stable_sort(extents, {}, &Extent::offset);
  std::vector<Extent> gaps;
  uint64_t next = 0;
  for (const Extent extent : extents) {
    require(extent.offset >= next && extent.offset <= layout.size_bytes &&
                extent.size_bytes <= layout.size_bytes - extent.offset,
            "its parts overlap, or lie outside the file");
    if (extent.offset > next) gaps.push_back({next, extent.offset - next});
    next = extent.offset + extent.size_bytes;
  }
  return gaps;
}

CacheLayout read_layout(ByteReader& in, uint64_t size_bytes, bool has_tokens) {
  CacheLayout layout;
  layout.size_bytes = size_bytes;
  layout.has_tokens = has_tokens;
  Budget budget;
  layout.sections.resize(in.bounded(kMaxSections, "section count"));
  for (Section& section : layout.sections) section = read_section(in, budget);
  layout.tables.resize(take_count(in, budget.extents, "table count"));
  for (Table& table : layout.tables) {
    table.offset = in.bounded(kMaxSourceBytes, "offset");
    table.records = in.bounded(kMaxRows, "record count");
    table.words = in.bounded(kMaxTableWords, "word count");
    table.token_word = in.bounded(kMaxTableWords, "token word");
  }
  layout.arrays.resize(take_count(in, budget.extents, "array count"));
  for (Array& array : layout.arrays) {
    array.offset = in.bounded(kMaxSourceBytes, "offset");
    array.size_bytes = in.bounded(kMaxSourceBytes, "array size");
    array.type = read_element_type(in, "element type");
  }
  return layout;
}

void write_layout(const CacheLayout& layout, ByteWriter& out) {
  out.varint(layout.sections.size());
  for (const Section& section : layout.sections) write_section(section, out);
  out.varint(layout.tables.size());
  for (const Table& table : layout.tables) {
    out.varint(table.offset);
    out.varint(table.records);
    out.varint(table.words);
    out.varint(table.token_word);
  }
  out.varint(layout.arrays.size());
  for (const Array& array : layout.arrays) {
    out.varint(array.offset);
    out.varint(array.size_bytes);
    out.u8(static_cast<uint8_t>(array.type));
  }
}

}  // namespace kvtrie
