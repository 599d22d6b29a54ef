#include "tools/library/passages.h"

#include "tools/library/served_sessions.h"

#include <algorithm>

#include "format/session/token_index.h"

namespace kvtrie {
namespace {

// A session with fewer new tokens is not worth its reading.
constexpr uint32_t kLeastNewTokens = 64;

}  // namespace

bool has_own_rows(const SessionInfo& info) {
  return info.codec == Codec::kExact && info.origin < Origin::kContinued &&
         is_llama_format(info.format) && !info.labels.contains(kProjectorLabel);
}

void add_passages(const std::shared_ptr<Archive>& archive, std::span<const SessionEntry> sessions,
                  Runtime& runtime, size_t most_tokens, std::vector<Passage>& passages) {
  std::vector<std::pair<int64_t, const SessionEntry*>> latest;
  for (const SessionEntry& entry : sessions) {
    survives_damage([&] {
      if (const SessionInfo info = archive->read_info(entry); has_own_rows(info))
        latest.emplace_back(info.modified_ns, &entry);
    });
  }
  std::ranges::sort(latest, std::greater());
  SessionReader reader(*archive, runtime);
  size_t total = different_tokens(passages);
  for (size_t i = 0; i < latest.size() && total < most_tokens; ++i) {
    runtime.progress.check_cancelled();
    survives_damage([&] {
      Passage passage{.archive = archive, .session = archive->read_session(*latest[i].second)};
      if (!can_be_lossy(passage.session.layout)) return;
      passage.tokens = reader.read_tokens(passage.session);
      for (const Passage& other : passages)
        passage.first = std::max(passage.first, common_length(other.tokens, passage.tokens));
      if (passage.first + kLeastNewTokens > passage.tokens.size()) return;
      passage.end = static_cast<uint32_t>(
          std::min(passage.tokens.size(), passage.first + (most_tokens - total)));
      reader.verify_quickly(passage.session, passage.end);
      total += passage.end - passage.first;
      passages.push_back(std::move(passage));
    });
  }
}

std::vector<SessionEntry> sessions_of(Archive& archive, const ModelIdentity& model) {
  std::vector<SessionEntry> sessions = archive.sessions();
  std::erase_if(sessions, [&](const SessionEntry& entry) {
    ModelIdentity recorded;
    survives_damage([&] { recorded = archive.read_info(entry).identity; });
    return !recorded.is_known() || !recorded.is_same_model(model);
  });
  return sessions;
}

size_t different_tokens(std::span<const Passage> passages) {
  size_t total = 0;
  for (const Passage& passage : passages) total += passage.end - passage.first;
  return total;
}

const Section* lossy_section(std::span<const Passage> passages) {
  for (const Passage& passage : passages) {
    for (const Section& section : passage.session.layout.sections) {
      if (can_be_lossy(section)) return &section;
    }
  }
  return nullptr;
}

}  // namespace kvtrie
