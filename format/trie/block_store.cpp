#include "format/trie/block_store.h"

#include <algorithm>

namespace kvtrie {
namespace {

LoadedBlock checked(const BandShape& band, ByteView content) {
  RowSums sums = row_sums_of(band.shape, band.first_plane, content);
  if (!digest_matches(block_id_of(band.shape, sums, band.chain), band.block)) {
    fail(ErrorKind::kCorrupt, "a block does not decode to the content that was stored");
  }
  return {.content = content, .sums = std::move(sums)};
}

}  // namespace

bool has_good_block(Archive& archive, Digest id, Workspace& space) {
  const std::optional<RecordHeader> stored = archive.find_block(id);
  return stored && survives_damage([&] { archive.read_record(*stored, space.coded); });
}

bool GoodBlocks::have(std::vector<Digest> blocks) {
  std::erase_if(blocks, [&](Digest id) { return known_.contains(id); });
  std::atomic<bool> good = true;
  runtime_.workers.run(blocks.size(), [&](size_t b, Workspace& space) {
    if (!has_good_block(archive_, blocks[b], space)) good = false;
  });
  if (good) known_.insert(blocks.begin(), blocks.end());
  return good;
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
    refuse_new_block();
  }
  if (needed) archive.append_block(id, coded);
}

LoadedBlock load_block_into(Archive& archive, const BandShape& band, Workspace& space,
                            ByteSpan content, const BlockAids& aids) {
  space.decoder.decode(band.shape, archive.read_block(band.block, space.coded), content, aids);
  return checked(band, content);
}

LoadedBlock load_block(Archive& archive, const BandShape& band, Workspace& space,
                       const BlockAids& aids) {
  return load_block_into(archive, band, space, space.decoded.take(band.shape.size_bytes()), aids);
}

LoadedBlock load_lossy_block(Archive& archive, const BandShape& band, Workspace& space,
                             const LossyAids& aids) {
  const ByteView coded = archive.read_block(band.block, space.coded);
  const ByteSpan content = space.decoded.take(band.shape.size_bytes());
  space.lossy.decode(band.shape, coded, content, aids);
  return checked(band, content);
}

// NOLINTNEXTLINE(misc-no-recursion): a base has no base.
LoadedBlock load_chunk(Archive& archive, ElementType type, const Chunk& chunk, Workspace& space) {
  const ChunkShape shape(type, chunk.size_bytes);
  BandShape band{.shape = shape.block(), .block = chunk.block};
  if (!chunk.state) return load_block(archive, band, space);
  const std::optional<Chunk> base = chunk.base();
  const ByteView base_content =
      base ? load_chunk(archive, type, *base, space.for_base()).content : ByteView();
  const ByteSpan content = space.decoded.take(chunk.size_bytes);
  space.state_decoder.decode(chunk.state->shape, chunk.state->method,
                             archive.read_block(chunk.block, space.coded), base_content, content);
  band.chain = chunk.link();
  return checked(band, content);
}

void refuse_new_block() {
  fail(
      ErrorKind::kCorrupt,
      "a new block did not decode to its input, so nothing was stored; test this machine's memory");
}

void store_coded_block(ArchiveWriter& archive, Digest id, ByteView coded, Workspace& space) {
  if (archive.claim_block(id) && !has_good_block(archive, id, space))
    archive.append_block(id, coded);
}

}  // namespace kvtrie
