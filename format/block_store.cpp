#include "format/block_store.h"

#include <algorithm>

namespace kvtrie {

void store_block(ArchiveWriter& archive, Digest id, const BlockShape& shape, ByteView content,
                 Workspace& space) {
  if (!archive.claim_block(id)) return;
  const std::optional<RecordHeader> stored = archive.find_block(id);
  if (stored && survives_damage([&] { read_payload(archive.file(), *stored, space.coded); }))
    return;
  const ByteView coded = space.encoder.encode(shape, content);
  const ByteSpan decoded = space.decoded.take(content.size());
  if (!survives_damage([&] { space.decoder.decode(shape, coded, decoded); }) ||
      std::memcmp(decoded.data(), content.data(), content.size()) != 0) {
    fail(ErrorKind::kCorrupt,
         "a new block did not decode to its input, so nothing was stored; test this machine's "
         "memory");
  }
  archive.append_block(id, coded);
}

LoadedBlock load_block(Archive& archive, const BandShape& band, Workspace& space) {
  const ByteView coded = archive.read_block(band.block, space.coded);
  const ByteSpan content = space.decoded.take(band.shape.size_bytes());
  space.decoder.decode(band.shape, coded, content);
  RowSums sums = row_sums_of(band.shape, band.first_plane, content);
  if (!digest_matches(block_id_of(band.shape, sums), band.block)) {
    fail(ErrorKind::kCorrupt, "a block does not decode to the content that was stored");
  }
  return {.content = content, .sums = std::move(sums)};
}

}  // namespace kvtrie
