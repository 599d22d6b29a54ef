#pragma once

#include "format/archive_writer.h"
#include "format/content_hash.h"
#include "format/workers.h"

namespace kvtrie {

// Blocks into and out of an archive, by content. Any worker thread may call these.

// Whether the block is there with a good checksum.
bool has_good_block(Archive& archive, Digest id, Workspace& space);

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
  ByteView content;  // in the workspace's `decoded`
  RowSums sums;
};

// Throws unless the block decodes to content that has its id.
LoadedBlock load_block(Archive& archive, const BandShape& band, Workspace& space,
                       const BlockAids& aids = {});

}  // namespace kvtrie
