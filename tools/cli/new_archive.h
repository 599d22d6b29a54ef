#pragma once

#include "tools/cli/context.h"

namespace kvtrie {

// For `copy`, `compact` and `repair`: a verified archive of just these sessions, which is to be
// published as `path`. If some are damaged, the error names them all.
std::unique_ptr<ArchiveWriter> build_archive(Archive& from, std::span<const SessionEntry> sessions,
                                             const std::string& path, Context& context);

// Builds it and gives it its name. Returns its size.
uint64_t write_archive(Archive& from, std::span<const SessionEntry> sessions,
                       const std::string& path, bool force, Context& context);

}  // namespace kvtrie
