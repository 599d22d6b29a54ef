#include "format/block_store.h"

#include <algorithm>

namespace kvtrie {

bool has_good_block(Archive& archive, Digest id, Workspace& space) {
  const std::optional<RecordHeader> stored = archive.find_block(id);
  return stored && survives_damage([&] { read_payload(archive.file(), *stored, space.coded); });
}

void store_block(ArchiveWriter& archive, Digest id, const BlockShape& shape, ByteView content,
                 Workspace& space, const StoreSettings& settings) {
  const bool needed = archive.claim_block(id) && !has_good_block(archive, id, space);
  // A history must see every block.
  if (!needed && settings.encoder_aids.history == nullptr) return;
  const ByteView coded =
      space.encoder.encode(shape, content, settings.encoder_aids, settings.effort);
  const ByteSpan decoded = space.decoded.take(content.size());
  if (!survives_damage(
          [&] { space.decoder.decode(shape, coded, decoded, settings.decoder_aids); }) ||
      std::memcmp(decoded.data(), content.data(), content.size()) != 0) {
    fail(ErrorKind::kCorrupt,
         "a new block did not decode to its input, so nothing was stored; test this machine's "
         "memory");
  }
  if (needed) archive.append_block(id, coded);
}

LoadedBlock load_block(Archive& archive, const BandShape& band, Workspace& space,
                       const BlockAids& aids) {
  const ByteView coded = archive.read_block(band.block, space.coded);
  const ByteSpan content = space.decoded.take(band.shape.size_bytes());
  space.decoder.decode(band.shape, coded, content, aids);
  RowSums sums = row_sums_of(band.shape, band.first_plane, content);
  if (!digest_matches(block_id_of(band.shape, sums, band.chain), band.block)) {
    fail(ErrorKind::kCorrupt, "a block does not decode to the content that was stored");
  }
  return {.content = content, .sums = std::move(sums)};
}

}  // namespace kvtrie
