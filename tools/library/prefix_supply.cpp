#include "tools/library/prefix_supply.h"

#include <algorithm>

#include "tools/formats/cache_format.h"
#include "tools/library/long_rope.h"
#include "tools/library/served_sessions.h"

namespace kvtrie {
namespace {

// The search for a trusted earlier turn passes over at most this many more doubtful ones.
constexpr int kMostDoubtfulAncestors = 64;

// Whether every search that takes a session of the second kind also takes one of the first. A
// search that takes the continuations of lossy rows takes lossy rows too.
bool stands_in(std::pair<Origin, bool> other, std::pair<Origin, bool> ours) {
  return other.first <= ours.first &&
         (!other.second || ours.second || ours.first >= Origin::kContinued);
}

}  // namespace

PrefixSupply::PrefixSupply(Archive& archive, Runtime& runtime, const Footprint& footprint)
    : archive_(archive),
      reader_(archive, runtime),
      footprint_(footprint),
      members_(footprint.sessions.size()) {
  std::map<std::pair<const Family*, Digest>, std::optional<bool>> layouts;
  for (uint32_t s = 0; s < members_.size(); ++s) {
    const Footprint::Holder& holder = footprint.sessions[s];
    const SessionInfo& info = holder.info;
    if (info.is_tokens_only() || holder.cached_tokens == 0) continue;
    // Nothing shows that two states or windows of unrecorded models are of the same one.
    if (!info.identity.is_known() && holder.last_rows == holder.last_tokens) continue;
    // An engine restores only rows of its own rotation and RoPE factors, and an isolated client
    // only its own.
    const std::array variant{static_cast<uint8_t>(info.identity.rotation),
                             static_cast<uint8_t>(recorded_factors(info))};
    Family& family = families_[{checksum_of(variant, info.identity.key() + key_tag_of(info)),
                                &format_of(info), holder.shape_key}];
    // Unrecorded models may be different ones, and only equal rows show that they are not.
    Member& member =
        members_[s] = {.family = &family,
                       .end = info.identity.is_known() ? holder.last_tokens : holder.last_rows,
                       .trust = {info.origin, info.is_lossy()}};
    std::optional<bool>& rewinds = layouts[{&family, holder.layout_key}];
    // A cache that can go back to its first token can go back to any.
    if (!rewinds && holder.cached_tokens > 1) {
      if (const std::optional<uint32_t> tokens = ask(s, 1)) rewinds = *tokens == 1;
    }
    member.rewinds = rewinds.value_or(false);
    family[member.trust].all.insert(key_of(s));
    if (member.rewinds) family[member.trust].rewinding.insert(key_of(s));
  }
  link_ancestors();
}

void PrefixSupply::link_ancestors() {
  for (const auto& [key, family] : families_) {
    Line everyone;
    for (const auto& [trust, lines] : family) everyone.insert(lines.all.begin(), lines.all.end());
    uint32_t above = kNone;
    for (const auto& [rank, session] : everyone) {
      while (above != kNone &&
             !footprint_.runs.contains(members_[above].end, members_[session].end))
        above = members_[above].above;
      members_[session].above = std::exchange(above, session);
    }
  }
}

// Returns what the session's format says it can supply of `wanted` tokens, or nothing if no engine
// could continue it.
std::optional<uint32_t> PrefixSupply::ask(uint32_t session, uint32_t wanted) {
  const auto [answer, is_new] = answers_.try_emplace({session, wanted});
  if (!is_new) return answer->second;
  const SessionInfo& info = footprint_.sessions[session].info;
  try {
    const Session stored = archive_.read_session(archive_.require_session(info.name));
    // The model's window is not known here, so a window is not counted on to reach further back.
    return answer->second = format_of(info).servable_tokens(reader_, stored, wanted);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
    return std::nullopt;
  }
}

uint32_t PrefixSupply::live_ancestor(uint32_t session) {
  uint32_t found = members_[session].above;
  while (found != kNone && members_[found].is_removed) found = members_[found].above;
  // The links are shortened, so that removed sessions are not passed again.
  while (session != found) session = std::exchange(members_[session].above, found);
  return found;
}

// In the trie's order, the sessions that share the most with one are next to it.
std::vector<uint32_t> PrefixSupply::candidates_for(uint32_t session) {
  const Member& member = members_[session];
  const auto key = key_of(session);
  const std::pair<uint32_t, uint32_t> beyond{footprint_.runs.end_rank(member.end), 0};
  std::vector<uint32_t> found;
  const auto take_before = [&](const Line& line, const auto& limit) {
    if (const auto next = line.lower_bound(limit); next != line.begin())
      found.push_back(std::prev(next)->second);
  };
  // The last turn of a conversation comes first, so that it alone is asked for all the others.
  for (const auto& [trust, lines] : *member.family) {
    if (stands_in(trust, member.trust)) take_before(lines.rewinding, beyond);
  }
  for (const auto& [trust, lines] : *member.family) {
    if (!stands_in(trust, member.trust)) continue;
    const Line& rewinding = lines.rewinding;
    take_before(rewinding, key);
    if (const auto next = rewinding.upper_bound(key); next != rewinding.end())
      found.push_back(next->second);
    // The next turn may have a checkpoint here.
    const Line& all = lines.all;
    if (const auto next = all.upper_bound(key); next != all.end() && *next < beyond)
      found.push_back(next->second);
  }
  uint32_t above = live_ancestor(session);
  for (int i = 0; i < kMostDoubtfulAncestors && above != kNone; ++i, above = live_ancestor(above)) {
    if (!stands_in(members_[above].trust, member.trust)) continue;
    found.push_back(above);
    break;
  }
  std::erase(found, session);
  return found;
}

uint32_t PrefixSupply::supplied_by(uint32_t other, uint32_t session) {
  Member& supplier = members_[other];
  const Footprint::Holder& holder = footprint_.sessions[other];
  const Forest::Node fork = footprint_.runs.common_ancestor(supplier.end, members_[session].end);
  const auto common =
      static_cast<uint32_t>(std::min<uint64_t>(footprint_.shares[fork].depth, kMaxRows));
  const uint32_t wanted = usable_tokens(holder.info, common);
  const uint32_t estimate = std::min(wanted, holder.cached_tokens);
  const bool supersedes = estimate >= footprint_.sessions[session].cached_tokens;
  if (supplier.is_confirmed || (!supersedes && (supplier.rewinds || fork == supplier.end)))
    return estimate;
  const uint32_t tokens = ask(other, wanted).value_or(0);
  supplier.is_confirmed = supplier.rewinds && tokens == estimate && estimate < holder.cached_tokens;
  return tokens;
}

PrefixSupply::Loss PrefixSupply::loss_without(uint32_t session) {
  const uint32_t tokens = footprint_.sessions[session].cached_tokens;
  uint32_t supplied = 0;
  if (members_[session].family == nullptr) return {.tokens = tokens};
  for (const uint32_t other : candidates_for(session)) {
    supplied = std::max(supplied, supplied_by(other, session));
    if (supplied >= tokens) return {.successor = other};
  }
  return {.tokens = tokens - supplied};
}

void PrefixSupply::remove(uint32_t session) {
  Member& member = members_[session];
  member.is_removed = true;
  if (member.family == nullptr) return;
  member.family->at(member.trust).all.erase(key_of(session));
  member.family->at(member.trust).rewinding.erase(key_of(session));
}

}  // namespace kvtrie
