#pragma once

#include "tools/cli/report/trie_drawing.h"
#include "tools/library/conversations.h"
#include "tools/library/inventory.h"
#include "tools/library/layer_costs.h"
#include "tools/library/serving_record.h"
#include "tools/library/transcript.h"

namespace kvtrie {

constexpr size_t kUsualLines = 200;

// This is what `inspect` and the dashboard show of an archive.
struct PageContent {
  struct Message {
    std::optional<Transcript::Role> role;  // Text outside any message has none.
    std::string text;
  };

  std::string title;
  std::string summary;
  std::vector<std::pair<std::string, uint64_t>> bytes;  // These are by what they hold.
  std::vector<TrieEdge> edges;
  size_t most_lines = 0;  // This bounds the trie, and the list of conversations.
  std::vector<LayerCosts> costs;
  ServingRecord serving;

  // These have users' text.
  std::optional<Conversations> conversations;
  std::map<size_t, std::string> edge_texts;
  std::vector<std::string> miss_texts;
  std::optional<std::vector<Message>> messages;  // They are those of the only conversation.

  // Only the dashboard has a token, and with that its links and its search.
  std::string token;
  std::string search;
};

// Returns the totals, the bytes and the trie.
PageContent outline_of(Archive& archive, const ArchiveInventory& inventory, std::string title,
                       size_t most_lines);

// Adds the conversations that the filter selects, and the text of the trie and of the misses.
void add_texts(PageContent& page, Archive& archive, Runtime& runtime, const Footprint& footprint,
               const ConversationFilter& filter);

// Returns the messages of a session, or nothing if its text cannot be read.
std::vector<PageContent::Message> messages_of(Archive& archive, Runtime& runtime,
                                              const std::string& session);

}  // namespace kvtrie
