#pragma once

#include "format/session_writer.h"
#include "tools/cli/context.h"

namespace kvtrie {

// What `pack` and `capture` say of the sessions that they stored.
void report_session(Context& context, const PackResult& result);
void report_totals(Context& context, std::span<const PackResult> results, uint64_t bytes_added);

}  // namespace kvtrie
