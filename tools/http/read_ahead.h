#pragma once

#include "tools/http/http.h"
#include "tools/http/memory_budget.h"

namespace kvtrie {

// Reads a streamed reply on a thread of its own, as fast as it comes, and returns the function that
// hands its pieces on. So a client that stops reading does not hide the reply's end. If the client
// falls too far behind, or that function is destroyed, `cancel` must make `next` end soon.
NextPiece read_ahead(NextPiece next, std::function<void()> cancel, MemoryBudget& budget);

}  // namespace kvtrie
