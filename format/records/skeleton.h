#pragma once

#include <span>

#include "format/os/file.h"
#include "format/records/cache_layout.h"
#include "format/records/digest.h"

namespace kvtrie {

// Spec, "Skeletons": a file's gaps as they are, then its tables as runs. A list of cells in order
// then costs a few bytes however long it is. Both functions return the terms of the session's
// digest for the bytes that they handle.

Digest pack_skeleton(const Source& file, const CacheLayout& layout, std::span<const Token> tokens,
                     Bytes& skeleton);

Digest unpack_skeleton(ByteView skeleton, const CacheLayout& layout, std::span<const Token> tokens,
                       Sink& file);

}  // namespace kvtrie
