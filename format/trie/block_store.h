#pragma once

#include "format/container/archive_writer.h"
#include "format/records/content_hash.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// These put blocks into an archive and take them out, by their content. Any worker thread may call
// them.

// Returns whether the block is there with a good checksum.
bool has_good_block(Archive& archive, Digest id, Workspace& space);

// Checks many blocks at once in that way, from the main thread, and remembers the good ones.
class GoodBlocks {
 public:
  GoodBlocks(Archive& archive, Runtime& runtime) : archive_(archive), runtime_(runtime) {}
  bool have(std::vector<Digest> blocks);

 private:
  Archive& archive_;
  Runtime& runtime_;
  std::unordered_set<Digest, DigestHash> known_;
};

struct StoreSettings {
  Effort effort = Effort::kUsual;
  BlockAids encoder_aids;
  BlockAids decoder_aids;
};

// Makes sure that the archive has a good copy of the block `id`, whose content this is. A new copy
// is decoded and compared before it is written.
void store_block(ArchiveWriter& archive, Digest id, const BlockShape& shape, ByteView content,
                 Workspace& space, const StoreSettings& settings = {});

struct LoadedBlock {
  ByteView content;  // in the workspace's `decoded`, unless the caller gave room
  RowSums sums;
};

// These read and decode a band's block. They throw unless its content has its id.
LoadedBlock load_block(Archive& archive, const BandShape& band, Workspace& space,
                       const BlockAids& aids = {});
LoadedBlock load_block_into(Archive& archive, const BandShape& band, Workspace& space,
                            ByteSpan content, const BlockAids& aids = {});
LoadedBlock load_lossy_block(Archive& archive, const BandShape& band, Workspace& space,
                             const LossyAids& aids);

// Does the same for a chunk of an array of that type, whether it is plain or of a state.
LoadedBlock load_chunk(Archive& archive, ElementType type, const Chunk& chunk, Workspace& space);

// Throws the error for a new block that did not decode to its input.
[[noreturn]] void refuse_new_block();
// Appends a block that is coded already, unless the archive has a good copy.
void store_coded_block(ArchiveWriter& archive, Digest id, ByteView coded, Workspace& space);

}  // namespace kvtrie
