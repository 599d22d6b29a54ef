#include "tools/library/eviction.h"

#include <algorithm>
#include <tuple>

#include "format/session/token_index.h"

namespace kvtrie {
namespace {

constexpr double kSecondsPerDay = 86400;
// A file with no tokens is taken for a cache of a middling model.
constexpr double kGuessedBytesPerToken = 100e3;

double worth_of(const SessionInfo& info, Use use, int64_t now_s) {
  const double tokens =
      info.tokens ? *info.tokens : static_cast<double>(info.source_bytes) / kGuessedBytesPerToken;
  const double idle_s =
      static_cast<double>(now_s) - static_cast<double>(std::max(info.stored_s, use.last_s));
  return tokens * (1 + static_cast<double>(use.count)) /
         (1 + std::max(idle_s, 0.0) / kSecondsPerDay);
}

struct Candidate {
  bool superseded = false;
  double worth = 0;
  uint64_t own_bytes = 0;
  int64_t modified_ns = 0;
  size_t session = 0;

  auto rank() const {
    return std::tuple(!superseded, worth / static_cast<double>(own_bytes), modified_ns, session);
  }
  bool operator<(const Candidate& other) const { return rank() < other.rank(); }
};

// With one holder left, the exclusive or of their numbers names it.
struct Holders {
  size_t count = 0;
  size_t mixed = 0;
};

}  // namespace

std::vector<Eviction> eviction_order(Archive& archive, Runtime& runtime, const Footprint& footprint,
                                     const std::set<std::string>& pinned, int64_t now_s) {
  std::vector<Holders> holders(footprint.shares.size());
  for (size_t s = 0; s < footprint.sessions.size(); ++s) {
    for (const uint32_t share : footprint.sessions[s].shares) {
      holders[share] = {.count = holders[share].count + 1, .mixed = holders[share].mixed ^ s};
    }
  }
  SessionReader reader(archive, runtime);
  TokenIndex tokens(archive, reader);
  std::vector<Candidate> candidates;
  std::set<Candidate> queue;
  for (const Footprint::Holder& holder : footprint.sessions) {
    const SessionInfo& info = holder.info;
    Candidate candidate{.worth = worth_of(info, archive.read_use(info.name), now_s),
                        .own_bytes = holder.record_bytes,
                        .modified_ns = info.modified_ns,
                        .session = candidates.size()};
    survives_damage([&] {
      const Session session = archive.read_session(archive.require_session(info.name));
      candidate.superseded =
          tokens.is_continued(info.identity, reader.read_indexed_tokens(session));
    });
    for (const uint32_t share : holder.shares) {
      if (holders[share].count == 1) candidate.own_bytes += footprint.shares[share].size_bytes;
    }
    candidates.push_back(candidate);
    if (!pinned.contains(info.name)) queue.insert(candidate);
  }

  std::vector<Eviction> order;
  for (uint64_t remaining = footprint.size_bytes(); !queue.empty();) {
    const Candidate victim = queue.extract(queue.begin()).value();
    const Footprint::Holder& holder = footprint.sessions[victim.session];
    remaining -= victim.own_bytes;
    order.push_back({.name = holder.info.name,
                     .superseded = victim.superseded,
                     .freed_bytes = victim.own_bytes,
                     .remaining_bytes = remaining});
    for (const uint32_t share : holder.shares) {
      holders[share].mixed ^= victim.session;
      if (--holders[share].count != 1) continue;
      Candidate& heir = candidates[holders[share].mixed];
      const bool queued = queue.erase(heir) != 0;
      heir.own_bytes += footprint.shares[share].size_bytes;
      if (queued) queue.insert(heir);
    }
  }
  return order;
}

}  // namespace kvtrie
