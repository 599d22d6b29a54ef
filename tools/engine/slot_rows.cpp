#include "tools/engine/slot_rows.h"

#include <algorithm>

#include "codec/kernels/targets.h"
#include "format/records/row_io.h"
#include "tools/formats/llama/llama_restore.h"

namespace kvtrie {
namespace {

std::vector<Section> sections_of(ByteView file) {
  const LlamaReading reading = read_llama_state(MemorySource(file));
  if (!reading.state) fail(ErrorKind::kUnsupported, "the engine's state cannot be read");
  std::vector<Section> sections;
  for (const LlamaSection& section : reading.state->body) {
    for (const CellGroup& group : section.groups) sections.push_back(section_of(group));
  }
  return sections;
}

}  // namespace

SlotRows::SlotRows(const LlamaState& sample, std::span<const Token> tokens, uint32_t window_cells) {
  const auto length = static_cast<uint32_t>(tokens.size());
  ByteWriter out(file_);
  write_slot_header(out, sample.version, false, tokens);
  for (size_t s = 0; s < sample.body.size(); ++s)
    add_section(sample.body[s], tokens, s == 0 ? length : std::min(length, window_cells));
  sections_ = sections_of(file_);
}

// spec/interchange.md describes these fields.
void SlotRows::add_section(const LlamaSection& like, std::span<const Token> tokens,
                           uint32_t cells) {
  const CellGroup& group = like.groups.front();
  const auto length = static_cast<uint32_t>(tokens.size());
  ByteWriter out(file_);
  if (like.streams != 0) out.u32(like.streams);
  out.u32(cells);
  for (uint32_t position = length - cells; position < length; ++position) {
    const std::array<uint32_t, 5> words{position, 1, position, position,
                                        static_cast<uint32_t>(tokens[position])};
    out.bytes(bytes_of(std::span(words).first(2 + like.extra_words)));
    out.u32(0);
  }
  out.u32(group.values_transposed ? 1 : 0);
  out.u32(group.layers);
  if (group.rotation) out.bytes(bytes_of(*group.rotation));
  const auto add = [&](const TensorRecord& record, bool transposed) {
    out.u32(static_cast<uint32_t>(ggml_type_of(record.type)));
    if (transposed) {
      out.u32(traits(record.type).unit_bytes);
      out.u32(static_cast<uint32_t>(values_in(record.type, record.row_bytes)));
    } else {
      out.u64(record.row_bytes);
    }
    file_.resize(file_.size() + cells * record.row_bytes);
  };
  for (const TensorRecord& record : group.keys) add(record, false);
  for (const TensorRecord& record : group.values) add(record, group.values_transposed);
  for (uint32_t stream = 1; stream < like.streams; ++stream) out.u32(0);
}

void SlotRows::set(uint32_t position, const FloatPlanes& planes) {
  MemorySink sink(file_);
  Bytes halves;
  size_t next = 0;
  for (const Section& section : sections_) {
    for (const Plane& plane : section.planes) {
      const std::vector<float>& values = planes[next++];
      ByteView rows = bytes_of(values);
      if (plane.shape.type != ElementType::kF32) {
        halves.resize(values.size() * sizeof(uint16_t));
        default_kernels().transform.narrow(
            plane.shape.type == ElementType::kF16 ? Half::kF16 : Half::kBf16, values.data(),
            values.size(), halves.data());
        rows = halves;
      }
      scatter_rows(sink, section, plane, position - section.first_position, rows);
    }
  }
}

void SlotRows::copy_from(const SlotRows& longer) {
  MemorySink sink(file_);
  Bytes rows;
  for (size_t s = 0; s < sections_.size(); ++s) {
    const Section& from = longer.sections_[s];
    const Section& to = sections_[s];
    for (size_t p = 0; p < to.planes.size(); ++p) {
      rows.resize(size_t{to.rows} * to.planes[p].shape.row_bytes);
      gather_rows(MemorySource(longer.file_), from, from.planes[p], to.first_position, rows);
      scatter_rows(sink, to, to.planes[p], 0, rows);
    }
  }
}

FloatPlanes last_rows_of(ByteView file, uint32_t count) {
  FloatPlanes planes;
  for (const Section& section : sections_of(file)) {
    if (section.rows < count)
      fail(ErrorKind::kUnsupported, "the engine did not keep a row for each token");
    for (const Plane& plane : section.planes) {
      Bytes rows(size_t{count} * plane.shape.row_bytes);
      gather_rows(MemorySource(file), section, plane, section.rows - count, rows);
      planes.push_back(widen(plane.shape.type, rows));
    }
  }
  return planes;
}

}  // namespace kvtrie
