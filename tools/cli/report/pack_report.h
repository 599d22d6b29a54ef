#pragma once

#include "tools/cli/context.h"
#include "tools/cli/terminal/json.h"

namespace kvtrie {

// These print what `pack` and `capture` say of the sessions that they stored.
void report_session(Context& context, const PackResult& result);
// With --json, the keys of `extra` are printed too.
void report_totals(Context& context, const IngestReport& report,
                   const Json& extra = Json::object());

Json json_of(const PackResult& result);
// Says what the user may not expect of the lossy codec.
void note_codecs(Context& context, const CodingSpec& coding,
                 std::span<const IngestedSession> results);

}  // namespace kvtrie
