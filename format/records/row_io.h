#pragma once

#include "format/os/file.h"
#include "format/records/cache_layout.h"

namespace kvtrie {

// These two copy between a file's bytes and rows in position order, whatever the order of its cells
// and however the plane is arranged. `rows` holds whole rows, from `first_row` on.

void gather_rows(const Source& file, const Section& section, const Plane& plane, uint32_t first_row,
                 ByteSpan rows);

void scatter_rows(Sink& file, const Section& section, const Plane& plane, uint32_t first_row,
                  ByteView rows);

// Returns the file's token list, which is empty if it has none.
std::vector<Token> gather_tokens(const Source& file, const CacheLayout& layout);

}  // namespace kvtrie
