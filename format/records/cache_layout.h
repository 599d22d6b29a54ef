#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "codec/block_shape.h"
#include "codec/byte_reader.h"
#include "codec/byte_writer.h"
#include "codec/model/weights.h"

namespace kvtrie {

// A layout is what an importer returns. It says which bytes of a file are what (spec, "Layouts").
// It is a description only. A wrong one that is still valid costs bytes, never exactness.

enum class PlaneRole : uint8_t { kOther, kKey, kValue };

struct Plane {
  PlaneShape shape;
  PlaneRole role = PlaneRole::kOther;
  bool transposed = false;  // the file holds it channel by channel
  uint64_t offset = 0;
  // If there are heads, the file holds it head by head, as tensors of heads x tokens x channels do.
  uint32_t heads = 0;
  uint64_t head_stride = 0;  // in bytes
  uint32_t layer = 0;        // of the model; only such planes record it

  bool operator==(const Plane&) const = default;
};

// A run is consecutive rows of a section, in position order, that lie in consecutive cells of the
// file.
struct CellRun {
  uint32_t first_row = 0;
  uint32_t first_cell = 0;
  uint32_t count = 0;

  bool operator==(const CellRun&) const = default;
};

// A section is planes that have a row for each of the same positions.
struct Section {
  uint32_t rows = 0;
  uint32_t first_position = 0;
  bool sliding = false;  // a later save may begin at a later position
  std::vector<Plane> planes;
  std::vector<CellRun> order;

  std::vector<PlaneShape> plane_shapes() const;
  uint64_t row_bytes() const;
  bool operator==(const Section&) const = default;
};

// A table is records of 32-bit words that mostly change by constant steps, such as a list of cells.
struct Table {
  uint64_t offset = 0;
  uint32_t records = 0;
  uint32_t words = 0;
  uint32_t token_word = 0;  // if not 0, this word is usually the token at the position in word 0

  bool operator==(const Table&) const = default;
};

// An array is values that are not rows, such as a recurrent state.
struct Array {
  uint64_t offset = 0;
  uint64_t size_bytes = 0;
  ElementType type = ElementType::kBytes;

  bool operator==(const Array&) const = default;
};

struct Extent {
  uint64_t offset = 0;
  uint64_t size_bytes = 0;
};

struct CacheLayout {
  uint64_t size_bytes = 0;
  bool has_tokens = false;  // then the first section is the token list
  std::vector<Section> sections;
  std::vector<Table> tables;
  std::vector<Array> arrays;

  // Returns whether the token list was given beside the file, and is no part of it.
  bool has_detached_tokens() const {
    return has_tokens && sections.front().planes.front().offset == size_bytes;
  }
  bool operator==(const CacheLayout&) const = default;
};

Section token_section(uint64_t offset, uint32_t count);
std::vector<CellRun> cells_in_order(uint32_t count);
CacheLayout opaque_layout(uint64_t size_bytes);

// Returns the bytes that nothing in the layout describes, in order. Throws if the layout is invalid
// or past a limit.
std::vector<Extent> gaps_of(const CacheLayout& layout);

CacheLayout read_layout(ByteReader& in, uint64_t size_bytes, bool has_tokens);
void write_layout(const CacheLayout& layout, ByteWriter& out);

}  // namespace kvtrie
