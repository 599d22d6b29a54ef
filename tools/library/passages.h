#pragma once

// This chooses the stored rows that the lossy codec is trained on. They must be the model's own:
// never lossy, and never computed from lossy or shifted ones.

#include "tools/library/model_spec.h"

namespace kvtrie {

// A passage is a text, and perhaps a stored session that has its rows.
struct Passage {
  std::vector<Token> tokens;
  std::shared_ptr<Archive> archive;  // This is null if the rows are not stored.
  Session session;
  // The rows from `first` up to `end` are to be trained on. An earlier passage has those before.
  uint32_t first = 0;
  uint32_t end = 0;
};

// Returns whether llama.cpp saved the session, and its rows are exact, trusted and of text alone.
bool has_own_rows(const SessionInfo& info);

// Adds those of the sessions that have their own rows, and could be lossy, to `passages`, the
// latest first, until these have `most_tokens` different tokens. Sessions that are damaged, or have
// been evicted, are passed over.
void add_passages(const std::shared_ptr<Archive>& archive, std::span<const SessionEntry> sessions,
                  Runtime& runtime, size_t most_tokens, std::vector<Passage>& passages);
// Returns the sessions that are recorded as that model's.
std::vector<SessionEntry> sessions_of(Archive& archive, const ModelIdentity& model);

size_t different_tokens(std::span<const Passage> passages);
// Returns the first section of the passages that can be lossy, or null.
const Section* lossy_section(std::span<const Passage> passages);

}  // namespace kvtrie
