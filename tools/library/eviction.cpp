#include "tools/library/eviction.h"

#include <algorithm>
#include <tuple>

#include "format/compact/ownership.h"
#include "tools/library/prefix_supply.h"

namespace kvtrie {
namespace {

// Worth falls in inverse proportion to idle time, which has no scale of its own: twice the age
// halves it, for minutes as for days. Below the time between two turns of a chat it levels off.
constexpr double kTurnSeconds = 60;
// A conversation is in use for as long as a person may take to read a reply and write the next.
constexpr double kInUseSeconds = 300;
// Many requests never have a next turn, so among the sessions in use, one that has had one counts
// as this many times more recent. It is a rule of thumb.
constexpr double kResumedWeight = 4;
// A file with no tokens is taken for a cache of a middling model.
constexpr double kGuessedBytesPerToken = 100e3;

enum class Tier : uint8_t { kSuperseded, kIdle, kInUse };

class Ranking {
 public:
  Ranking(Archive& archive, Runtime& runtime, const Footprint& footprint,
          const EvictionSetting& setting)
      : footprint_(footprint),
        ownership_(footprint),
        supply_(archive, runtime, footprint),
        setting_(setting) {
    for (const Footprint::Holder& holder : footprint.sessions) {
      Use use = archive.read_use(holder.info.name);
      use.last_s = std::max(use.last_s, holder.info.stored_s);
      candidates_.push_back({.use = use, .own_bytes = holder.record_bytes});
    }
    for (uint32_t s = 0; s < footprint.shares.size(); ++s) {
      if (ownership_.owner(s) < candidates_.size())
        candidates_[ownership_.owner(s)].own_bytes += footprint.shares[s].size_bytes;
    }
    for (uint32_t s = 0; s < candidates_.size(); ++s) {
      if (setting.pinned.contains(footprint.sessions[s].info.name)) continue;
      candidates_[s].loss = supply_.loss_without(s);
      queue_.insert(rank_of(s));
    }
  }

  std::vector<Eviction> run() {
    std::vector<Eviction> order;
    for (uint64_t remaining = footprint_.size_bytes(); !queue_.empty();) {
      const uint32_t session = std::get<uint32_t>(*queue_.begin());
      Candidate& victim = candidates_[session];
      // A loss grows as other sessions go, so it is enough to look again at the first in line.
      const PrefixSupply::Loss loss = supply_.loss_without(session);
      if (loss.tokens > victim.loss.tokens) {
        change(session, [&] { victim.loss = loss; });
        continue;
      }
      queue_.erase(queue_.begin());
      remaining -= victim.own_bytes;
      order.push_back({.name = footprint_.sessions[session].info.name,
                       .superseded = loss.successor.has_value(),
                       .freed_bytes = victim.own_bytes,
                       .remaining_bytes = remaining});
      // The requests that a superseded session served will go to its successor.
      if (loss.successor) {
        order.back().successor = footprint_.sessions[*loss.successor].info.name;
        Use& use = candidates_[*loss.successor].use;
        change(*loss.successor, [&] { use = merged_use(use, victim.use); });
      }
      supply_.remove(session);
      ownership_.give_up(session, [&](uint32_t heir, uint32_t share) {
        if (const uint64_t size_bytes = footprint_.shares[share].size_bytes; size_bytes != 0)
          change(heir, [&] { candidates_[heir].own_bytes += size_bytes; });
      });
    }
    return order;
  }

 private:
  struct Candidate {
    Use use;
    uint64_t own_bytes = 0;
    PrefixSupply::Loss loss;
  };
  using Rank = std::tuple<Tier, double, int64_t, uint32_t>;

  Rank rank_of(uint32_t session) const {
    const SessionInfo& info = footprint_.sessions[session].info;
    const Candidate& candidate = candidates_[session];
    const double idle_s = std::max(
        static_cast<double>(setting_.now_s) - static_cast<double>(candidate.use.last_s), 0.0);
    const bool was_resumed = candidate.use.count != 0;
    if (!candidate.loss.successor && idle_s < kInUseSeconds && setting_.is_serving) {
      return {Tier::kInUse, (was_resumed ? kResumedWeight : 1) / (1 + idle_s), info.modified_ns,
              session};
    }
    Tier tier = was_resumed && idle_s < kInUseSeconds ? Tier::kInUse : Tier::kIdle;
    double tokens = info.tokens ? candidate.loss.tokens
                                : static_cast<double>(info.source_bytes) / kGuessedBytesPerToken;
    // Superseded sessions lose nothing, so among them those that free the most go first.
    if (candidate.loss.successor) std::tie(tier, tokens) = std::pair(Tier::kSuperseded, 1);
    const double worth =
        tokens * (1 + static_cast<double>(candidate.use.count)) / (1 + idle_s / kTurnSeconds);
    return {tier, worth / static_cast<double>(candidate.own_bytes), info.modified_ns, session};
  }

  // Runs `edit`, which changes the session's rank. A pinned session stays out of the queue.
  template <class Edit>
  void change(uint32_t session, const Edit& edit) {
    const bool is_queued = queue_.erase(rank_of(session)) != 0;
    edit();
    if (is_queued) queue_.insert(rank_of(session));
  }

  const Footprint& footprint_;
  Ownership ownership_;
  PrefixSupply supply_;
  const EvictionSetting& setting_;
  std::vector<Candidate> candidates_;
  std::set<Rank> queue_;
};

}  // namespace

std::vector<Eviction> eviction_order(Archive& archive, Runtime& runtime, const Footprint& footprint,
                                     const EvictionSetting& setting) {
  return Ranking(archive, runtime, footprint, setting).run();
}

std::map<std::string, Use> inherited_uses(Archive& archive, std::span<const Eviction> evicted) {
  std::map<std::string, Use> passed;
  for (const Eviction& eviction : evicted) {
    const Use use = merged_use(archive.read_use(eviction.name), passed[eviction.name]);
    passed.erase(eviction.name);
    if (eviction.successor.empty() || use.count == 0) continue;
    Use& heir = passed[eviction.successor];
    heir = merged_use(merged_use(heir, use), archive.read_use(eviction.successor));
  }
  return passed;
}

}  // namespace kvtrie
