#include "tools/cli/report/page_content.h"

#include "tools/library/phrases.h"
#include "tools/library/session_texts.h"

namespace kvtrie {
namespace {

constexpr std::array<const char*, kContentKinds> kContentLabels{"K and V rows",
                                                                "token lists",
                                                                "recurrent states",
                                                                "opaque bytes",
                                                                "profiles",
                                                                "header and records",
                                                                "lossy K and V rows",
                                                                "their recent rows' refinement",
                                                                "modelled K and V rows",
                                                                "vocabularies and statistics"};

// A run of the trie shows the text of this many of its first tokens.
constexpr size_t kEdgeTokens = 120;
constexpr size_t kEdgeCharacters = 120;

void add_edge_texts(PageContent& page, SessionTexts& texts) {
  const std::vector<TrieEdge>& edges = page.edges;
  for (const size_t e : edges_in_order(edges, page.most_lines)) {
    const TrieEdge* below = &edges[e];
    while (below->sessions.empty()) below = &edges[below->children.front()];
    survives_damage([&] {
      const std::optional<Transcript> transcript = texts.read(
          below->sessions.front(), edges[e].start, std::min<size_t>(edges[e].tokens, kEdgeTokens));
      if (transcript) page.edge_texts[e] = excerpt(transcript->plain_text(), kEdgeCharacters);
    });
  }
}

}  // namespace

PageContent outline_of(Archive& archive, const ArchiveInventory& inventory, std::string title,
                       size_t most_lines) {
  PageContent page{.title = std::move(title),
                   .edges = trie_edges(archive, inventory.footprint),
                   .most_lines = most_lines,
                   .serving = ServingRecord::read(archive)};
  for (size_t kind = 0; kind < kContentKinds; ++kind) {
    if (inventory.bytes_by_content[kind] != 0)
      page.bytes.emplace_back(kContentLabels[kind], inventory.bytes_by_content[kind]);
  }
  page.bytes.emplace_back("for compact to free", inventory.reclaimable_bytes);
  page.summary = fmt::format(
      "format {}, {}, {} in {} ({:.2f}x); {} stored as {}", kFormatVersion,
      counted(inventory.sessions.size(), "session") +
          (inventory.lossy_sessions != 0 ? fmt::format(" ({} lossy)", inventory.lossy_sessions)
                                         : ""),
      human_size(inventory.source_bytes), human_size(inventory.archive_bytes),
      static_cast<double>(inventory.source_bytes) / static_cast<double>(inventory.archive_bytes),
      counted(inventory.tokens, "token"), stored_tokens(page.edges));
  return page;
}

void add_texts(PageContent& page, Archive& archive, Runtime& runtime, const Footprint& footprint,
               const ConversationFilter& filter) {
  page.conversations = find_conversations(archive, runtime, footprint, filter);
  SessionTexts texts(archive, runtime);
  add_edge_texts(page, texts);
  for (const Miss& miss : page.serving.misses) page.miss_texts.push_back(texts.quote(miss));
}

std::vector<PageContent::Message> messages_of(Archive& archive, Runtime& runtime,
                                              const std::string& session) {
  SessionTexts texts(archive, runtime);
  const std::optional<Transcript> transcript = texts.read(session);
  if (!transcript) return {};
  std::vector<PageContent::Message> messages;
  if (const std::string_view lead = transcript->lead(); !lead.empty())
    messages.push_back({.text = std::string(lead)});
  for (size_t i = 0; i < transcript->messages().size(); ++i)
    messages.push_back(
        {.role = transcript->messages()[i].role, .text = std::string(transcript->words(i))});
  return messages;
}

}  // namespace kvtrie
