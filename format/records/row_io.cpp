#include "format/records/row_io.h"

#include <algorithm>

namespace kvtrie {
namespace {

// A transposed plane moves in strips of channels that stay in the cache.
constexpr size_t kStripChannels = 32;

// Calls visit(first cell, rows before it, count) for each stretch of consecutive cells.
template <class Visit>
void for_each_stretch(const Section& section, uint32_t first_row, size_t rows, const Visit& visit) {
  auto run = std::ranges::upper_bound(section.order, first_row, {}, &CellRun::first_row);
  for (size_t done = 0; done < rows; ++run) {
    const CellRun& at = *std::prev(run);
    const size_t skipped = first_row + done - at.first_row;
    const size_t count = std::min(at.count - skipped, rows - done);
    visit(at.first_cell + skipped, done, count);
    done += count;
    if (run == section.order.end()) break;
  }
}

struct Strides {
  size_t outer = 0;
  size_t inner = 0;
};

void copy_matrix(size_t unit_bytes, size_t outer, size_t inner, const uint8_t* from,
                 Strides from_strides, uint8_t* to, Strides to_strides) {
  const auto copy = [&](auto unit) {
    for (size_t i = 0; i < outer; ++i) {
      for (size_t j = 0; j < inner; ++j) {
        std::memcpy(to + i * to_strides.outer + j * to_strides.inner,
                    from + i * from_strides.outer + j * from_strides.inner, unit);
      }
    }
  };
  if (unit_bytes == 2) return copy(std::integral_constant<size_t, 2>());
  if (unit_bytes == 4) return copy(std::integral_constant<size_t, 4>());
  copy(unit_bytes);
}

struct Strip {
  size_t unit_bytes;
  size_t channels;
  size_t rows;
  size_t start_in_rows;
  uint64_t start_in_file;
  uint64_t channel_stride;
  ByteSpan bytes;

  uint64_t offset_of(size_t channel) const { return start_in_file + channel * channel_stride; }
  ByteSpan channel(size_t i) const {
    return bytes.subspan(i * rows * unit_bytes, rows * unit_bytes);
  }
  Strides strides() const { return {.outer = unit_bytes, .inner = rows * unit_bytes}; }
};

template <class Visit>
void for_each_strip(const Section& section, const Plane& plane, uint32_t first_row, size_t rows,
                    const Visit& visit) {
  const size_t unit = traits(plane.shape.type).unit_bytes;
  const size_t width = plane.shape.row_bytes / unit;
  const uint64_t channel_stride = uint64_t{section.rows} * unit;
  Bytes bytes(kStripChannels * rows * unit);
  for_each_stretch(section, first_row, rows, [&](size_t cell, size_t done, size_t count) {
    for (size_t first = 0; first < width; first += kStripChannels) {
      visit(Strip{.unit_bytes = unit,
                  .channels = std::min(kStripChannels, width - first),
                  .rows = count,
                  .start_in_rows = done * plane.shape.row_bytes + first * unit,
                  .start_in_file = plane.offset + first * channel_stride + cell * unit,
                  .channel_stride = channel_stride,
                  .bytes = bytes});
    }
  });
}

// Calls visit(offset in the file, the piece's bytes, their place in the rows, count) for each head
// of each stretch.
template <class Visit>
void for_each_head(const Section& section, const Plane& plane, uint32_t first_row, size_t rows,
                   const Visit& visit) {
  const size_t head_bytes = plane.shape.row_bytes / plane.heads;
  Bytes bytes(rows * head_bytes);
  for_each_stretch(section, first_row, rows, [&](size_t cell, size_t done, size_t count) {
    for (size_t head = 0; head < plane.heads; ++head) {
      visit(plane.offset + head * plane.head_stride + cell * head_bytes,
            ByteSpan(bytes).first(count * head_bytes),
            done * plane.shape.row_bytes + head * head_bytes, count);
    }
  });
}

}  // namespace

void gather_rows(const Source& file, const Section& section, const Plane& plane, uint32_t first_row,
                 ByteSpan rows) {
  const size_t row_bytes = plane.shape.row_bytes;
  if (plane.heads > 1) {
    const size_t size = row_bytes / plane.heads;
    const auto gather = [&](uint64_t offset, ByteSpan bytes, size_t start, size_t count) {
      file.read(offset, bytes);
      copy_matrix(size, count, 1, bytes.data(), {.outer = size}, &rows[start],
                  {.outer = row_bytes});
    };
    return for_each_head(section, plane, first_row, rows.size() / row_bytes, gather);
  }
  if (!plane.transposed) {
    return for_each_stretch(section, first_row, rows.size() / row_bytes,
                            [&](size_t cell, size_t done, size_t count) {
                              file.read(plane.offset + cell * row_bytes,
                                        rows.subspan(done * row_bytes, count * row_bytes));
                            });
  }
  for_each_strip(section, plane, first_row, rows.size() / row_bytes, [&](const Strip& strip) {
    for (size_t c = 0; c < strip.channels; ++c) file.read(strip.offset_of(c), strip.channel(c));
    copy_matrix(strip.unit_bytes, strip.rows, strip.channels, strip.bytes.data(), strip.strides(),
                &rows[strip.start_in_rows], {.outer = row_bytes, .inner = strip.unit_bytes});
  });
}

void scatter_rows(Sink& file, const Section& section, const Plane& plane, uint32_t first_row,
                  ByteView rows) {
  const size_t row_bytes = plane.shape.row_bytes;
  if (plane.heads > 1) {
    const size_t size = row_bytes / plane.heads;
    const auto scatter = [&](uint64_t offset, ByteSpan bytes, size_t start, size_t count) {
      copy_matrix(size, count, 1, &rows[start], {.outer = row_bytes}, bytes.data(),
                  {.outer = size});
      file.write(offset, bytes);
    };
    return for_each_head(section, plane, first_row, rows.size() / row_bytes, scatter);
  }
  if (!plane.transposed) {
    return for_each_stretch(section, first_row, rows.size() / row_bytes,
                            [&](size_t cell, size_t done, size_t count) {
                              file.write(plane.offset + cell * row_bytes,
                                         rows.subspan(done * row_bytes, count * row_bytes));
                            });
  }
  for_each_strip(section, plane, first_row, rows.size() / row_bytes, [&](const Strip& strip) {
    copy_matrix(strip.unit_bytes, strip.rows, strip.channels, &rows[strip.start_in_rows],
                {.outer = row_bytes, .inner = strip.unit_bytes}, strip.bytes.data(),
                strip.strides());
    for (size_t c = 0; c < strip.channels; ++c) file.write(strip.offset_of(c), strip.channel(c));
  });
}

std::vector<Token> gather_tokens(const Source& file, const CacheLayout& layout) {
  if (!layout.has_tokens || layout.has_detached_tokens()) return {};
  std::vector<Token> tokens(layout.sections.front().rows);
  file.read(layout.sections.front().planes.front().offset, writable_bytes_of(tokens));
  return tokens;
}

}  // namespace kvtrie
