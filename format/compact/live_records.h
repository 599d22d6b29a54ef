#pragma once

// Space can also be freed with nothing decoded, by keeping whole records: either the rest of the
// file is freed in place, or those records are copied as they are. This says which they are.

#include "format/compact/ownership.h"

namespace kvtrie {

// Returns the records that the sessions which are not given up still need. The profiles that new
// sessions would take stay too. The footprint must be of whole segments, with no unreadable
// session.
LiveRecords find_live_records(Archive& archive, const Footprint& footprint,
                              const Ownership& ownership);

// Returns the sound headers of the live records, in the order in which they lie.
std::vector<RecordHeader> headers_of(Archive& archive, const LiveRecords& live);

// Returns a bound on the disk space that the archive needs once all but these are freed in place.
uint64_t occupied_after_freeing(Archive& archive, const LiveRecords& live,
                                std::span<const SessionEntry> sessions);

}  // namespace kvtrie
