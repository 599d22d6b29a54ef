#pragma once

#include <span>
#include <vector>

#include "codec/block_shape.h"
#include "format/hash/digest.h"
#include "format/os/file.h"

namespace kvtrie {

// Spec, "Content hashes". Each byte is hashed once, with its row. A block's id and the session's
// digest both follow from those hashes, and the digest does not depend on where blocks are cut.

// These have, for each row of a block, the sum of its planes' hashes.
using RowSums = std::vector<Digest>;

// Returns the sums of the block's rows. `first_plane` is the index of its first plane in its
// section.
RowSums row_sums_of(const BlockShape& shape, uint32_t first_plane, ByteView content);
// Returns a block's id. `chain` is its link in the spec's words, or 0 for a block that is coded
// against nothing.
Digest block_id_of(const BlockShape& shape, const RowSums& sums, Digest chain = {});
Digest chunk_id_of(ElementType type, ByteView content);

// The next four return the terms whose sum is a session's digest.
Digest rows_term(size_t section, uint32_t first_row, std::span<const Digest> sums);
// This is the term for `count` rows of a lossy segment, from its row `first` on. They count by
// their place in it, so that they can be shared without being decoded.
Digest lossy_rows_term(size_t section, uint32_t first_row, uint64_t lead, uint32_t first,
                       uint32_t count);
Digest chunk_term(uint64_t offset, Digest block_id);
Digest bytes_term(uint64_t offset, ByteView bytes);

// Returns the digest by which a lossy session knows the file that it was made from.
Digest source_digest(const Source& file);

}  // namespace kvtrie
