#include "format/records/content_hash.h"

#include <array>

#include "format/records/chunk.h"

namespace kvtrie {

RowSums row_sums_of(const BlockShape& shape, uint32_t first_plane, ByteView content) {
  RowSums sums(shape.rows);
  for (size_t p = 0, at = 0; p < shape.planes.size(); at += shape.plane_bytes(p++))
    add_digests(content.subspan(at, shape.plane_bytes(p)), first_plane + p, sums);
  return sums;
}

Digest block_id_of(const BlockShape& shape, const RowSums& sums, Digest chain) {
  Bytes bytes;
  ByteWriter out(bytes);
  out.varint(shape.planes.size());
  for (const PlaneShape plane : shape.planes) {
    out.u8(static_cast<uint8_t>(plane.type));
    out.varint(plane.row_bytes);
  }
  out.bytes(bytes_of(sums));
  if (chain) write_digest(chain, out);
  return digest_of(bytes);
}

Digest chunk_id_of(ElementType type, ByteView content) {
  const ChunkShape shape(type, static_cast<uint32_t>(content.size()));
  return block_id_of(shape.block(), row_sums_of(shape.block(), 0, content));
}

Digest rows_term(size_t section, uint32_t first_row, std::span<const Digest> sums) {
  Digest term;
  std::array<uint32_t, 2> place{static_cast<uint32_t>(section), first_row};
  for (const Digest sum : sums) {
    Digest weight = digest_of(bytes_of(place));
    weight.low |= 1;  // an odd factor loses nothing of the sum
    term += sum * weight;
    ++place[1];
  }
  return term;
}

Digest lossy_rows_term(size_t section, uint32_t first_row, uint64_t lead, uint32_t first,
                       uint32_t count) {
  RowSums sums;
  for (uint32_t row = first; row < first + count; ++row) sums.push_back({.low = lead, .high = row});
  return rows_term(section, first_row, sums);
}

Digest chunk_term(uint64_t offset, Digest block_id) {
  return bytes_term(offset, bytes_of(std::array{block_id.low, block_id.high}));
}

Digest bytes_term(uint64_t offset, ByteView bytes) { return digest_of(bytes, offset); }

Digest source_digest(const Source& file) {
  Bytes piece(size_t{1} << 20);
  Digest digest;
  for (uint64_t offset = 0, size = file.size(); offset < size; offset += piece.size()) {
    piece.resize(std::min<uint64_t>(piece.size(), size - offset));
    file.read(offset, piece);
    digest += bytes_term(offset, piece);
  }
  return digest;
}

}  // namespace kvtrie
