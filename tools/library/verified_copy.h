#pragma once

#include "format/compact/recoding.h"
#include "tools/library/repository.h"

namespace kvtrie {

// Compacting, copying and repairing all write some sessions into an empty archive with these.

// Commits the sessions and their vocabularies to `to`, and verifies them there. If some are
// damaged, it returns their names instead, and `to` is of no more use.
std::vector<std::string> try_copying(Archive& from, std::span<const SessionEntry> sessions,
                                     ArchiveWriter& to, Runtime& runtime,
                                     const Recoding* recoding = nullptr);
[[noreturn]] void refuse_damaged(const std::vector<std::string>& names);

// A block of the model codec may hold the rows of other sessions too, and only the model can cut
// those away. This returns the sessions for which that model is not at hand.
std::vector<SessionInfo> uncut_sessions(Archive& archive, std::span<const SessionEntry> sessions,
                                        const Runtime& runtime);
void warn_of_uncut(Archive& archive, Repository& repository);

}  // namespace kvtrie
