#pragma once

#include <set>

#include "format/trie/profile_store.h"

namespace kvtrie {

// A recoding asks a rewrite to code sessions with other options. A rewrite cannot copy the sessions
// that change their codec, or those whose modelled segments are to be cut, and so decodes and packs
// them again.

struct Recoding {
  CodingOptions options;
  std::optional<std::set<std::string>> only;  // the sessions that it is for, if not all
};

enum class Conversion : uint8_t {
  kNone,  // it is not asked for, or the session has that codec or no cache
  kWanted,
  kRowsAreGone,  // it is lossy, or has only tokens
  kUnfit,        // the codec cannot take such a cache
  kNoBasis,
  kNoModel,
};

// Returns whether the recoding changes the session's codec, or else why not.
Conversion conversion_of(Archive& archive, Runtime& runtime, const Recoding& recoding,
                         const Session& session);

// Returns the sessions that end in, or branch from, a modelled segment whose last rows none of the
// sessions uses. Only their model can cut such rows away.
std::vector<Session> sessions_with_unused_rows(Archive& archive,
                                               std::span<const SessionEntry> sessions);

struct Repacking {
  Session session;
  CodingOptions options;
};

// Returns the sessions that must be packed again. The longest goes first, so that the others find
// their rows in its long segments.
std::vector<Repacking> plan_repacking(Archive& archive, Runtime& runtime,
                                      std::span<const SessionEntry> sessions,
                                      const Recoding* recoding);
// Packs the plan's sessions into `to`, which must be inside a transaction.
void repack(Archive& from, std::span<const Repacking> plan, ArchiveWriter& to, Runtime& runtime);

}  // namespace kvtrie
