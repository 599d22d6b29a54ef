#pragma once

#include "format/container/archive_writer.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// Adds every session of `from` to `to`, in place of any of the same name, and verifies them there.
// It belongs inside a transaction of `to`.
//
// Exact rows and tokens go through the trie, so they are shared with any equal ones in `to`. Lossy
// and modelled segments are copied as they are, so nothing is quantised again and no model is
// needed. Their ids follow from their content, which shares those that `to` has already. They are
// copied whole, so `from` should be a rewrite that holds no other sessions' rows.
void graft(Archive& from, ArchiveWriter& to, Runtime& runtime);

}  // namespace kvtrie
