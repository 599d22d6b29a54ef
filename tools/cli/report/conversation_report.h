#pragma once

#include "tools/cli/terminal/json.h"
#include "tools/library/conversations.h"
#include "tools/library/serving_record.h"

namespace kvtrie {

// Keys are only ever added to these.
Json json_of(const StoredConversation& conversation);
Json json_of(std::span<const StoredConversation> conversations);
Json json_of(const ServingTotals& totals);
Json json_of(const Miss& miss);

// Returns a printable line for each conversation.
std::string conversation_table(std::span<const StoredConversation> conversations);

// Returns the totals in words, each with its label.
std::vector<std::pair<std::string, std::string>> describe(const ServingTotals& totals);

}  // namespace kvtrie
