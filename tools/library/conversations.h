// This shows an archive as people think of it: as conversations (conversation_groups.h), with their
// text. Nothing but the vocabularies is stored for that. All else is worked out from the sessions'
// tokens, in time that grows with the tokens that differ.
#pragma once

#include "format/compact/footprint.h"
#include "tools/library/vocabularies.h"

namespace kvtrie {

struct StoredConversation {
  // This stays the same as the conversation goes on, unless another begins in the same way.
  std::string id;
  std::string title;
  std::string model;  // No other model of the archive has this name. It is empty if unknown.
  ModelIdentity identity;
  std::vector<std::string> sessions;
  std::string latest;  // This session has the conversation as it was left.
  // These are the latest session's. A turn is a message of the user's.
  uint32_t turns = 0;
  uint32_t tokens = 0;
  uint64_t stored_bytes = 0;  // This counts all that its sessions need, shared or not.
  int64_t last_used_s = 0;
  bool has_text = false;
};

// A conversation is selected if all that is set here holds for it.
struct ConversationFilter {
  // Each of these is an id, at least four first digits of one, or the name of a session.
  std::vector<std::string> ids;
  std::optional<std::string> text;  // The case of ASCII letters is ignored.
  std::optional<int64_t> unused_since_s;
  std::optional<std::string> model;
  // This is a model whose vocabulary is used if the archive lacks it.
  const ModelSpec* reader = nullptr;
  // Otherwise an id that stands for no conversation is an error.
  bool skips_missing = false;

  bool is_empty() const { return ids.empty() && !text && !unused_since_s && !model; }
};

struct Conversations {
  std::vector<StoredConversation> selected;  // The latest comes first.
  // This many sessions might have had the text, but have none that can be searched.
  size_t unsearched = 0;
};

// The footprint must be of all the archive's sessions.
Conversations find_conversations(Archive& archive, Runtime& runtime, const Footprint& footprint,
                                 const ConversationFilter& filter);

// Returns the names of the conversations' sessions.
std::vector<std::string> session_names(std::span<const StoredConversation> conversations);

}  // namespace kvtrie
