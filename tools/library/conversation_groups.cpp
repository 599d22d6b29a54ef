#include "tools/library/conversation_groups.h"

#include <numeric>

namespace kvtrie {
namespace {

using Role = Transcript::Role;

// A text that goes on from another may drop or respell this many of its last tokens.
constexpr uint32_t kDroppedTokens = 16;

// Requests that begin with the same examples look like the edits of one chat. So they are taken for
// those only if a stored chat shows that the common turns were spoken, or else if there are just
// two of them, with this many turns in common.
constexpr uint32_t kTurnsBeyondExamples = 4;
constexpr uint32_t kNobody = UINT32_MAX;

}  // namespace

uint32_t ConversationGroups::child_of(uint32_t parent, uint64_t family, Role role,
                                      std::string_view text) {
  Node node = nodes_[parent];
  node.parent = parent;
  node.hash = checksum_of(bytes_of(text), parent != 0 ? node.hash : family);
  if (node.turns != 0 || role == Role::kUser) {
    if (node.turns++ == 0) node.opening = node.hash;
    node.bytes += text.size();
  }
  const auto [place, is_new] = node_by_hash_.try_emplace(node.hash, nodes_.size());
  if (is_new) nodes_.push_back(node);
  return place->second;
}

void ConversationGroups::add(const Member& member, const Transcript* transcript,
                             size_t kept_messages) {
  Entry& entry = entries_.emplace_back(Entry{.member = member});
  path_.resize(kept_messages);
  if (transcript == nullptr || transcript->messages().empty()) return;
  const std::span<const Transcript::Message> messages = transcript->messages();
  for (size_t m = kept_messages; m < messages.size(); ++m) {
    const uint32_t parent = m != 0 ? path_.back()
                                   : child_of(0, member.family, Role::kSystem,
                                              transcript->text().substr(0, messages[0].marker));
    path_.push_back(messages[m].role == Role::kAssistant
                        ? parent
                        : child_of(parent, 0, messages[m].role, transcript->content(m)));
  }
  entry.has_messages = true;
  entry.ends_in_reply = messages.back().role == Role::kAssistant;
  if (nodes_[path_.back()].turns != 0) entry.node = path_.back();
}

// In the trie's order, the member that has the most in common with one is next to it.
void ConversationGroups::follow_tokens(std::vector<uint32_t>& followed) const {
  const auto count = static_cast<uint32_t>(entries_.size());
  const auto common_before = [&](uint32_t i) { return i < count ? entries_[i].member.common : 0; };
  // This is the last member that goes on from one, if they all go on from each other.
  std::vector<uint32_t> chain_ends(count + 1, kNobody);
  for (uint32_t i = count; i-- > 0;) {
    const Entry& entry = entries_[i];
    const uint32_t tokens = entry.member.tokens;
    const bool is_continued = tokens != 0 && common_before(i + 1) == tokens;
    const uint32_t end = is_continued ? chain_ends[i + 1] : i;
    const bool is_chain = !is_continued || (end != kNobody && common_before(end + 1) < tokens);
    if (is_chain) chain_ends[i] = end;

    if (entry.node != 0 && entry.ends_in_reply) continue;
    if (is_continued) {
      const bool is_system_prompt = entry.node == 0 && entries_[i + 1].has_messages;
      if (!entry.member.is_named || (is_chain && !is_system_prompt)) followed[i] = i + 1;
    } else if (!entry.has_messages && !entry.member.is_named) {
      for (const uint32_t later : {i, i + 1}) {
        const uint32_t other = later == i ? i - 1 : later;
        if (common_before(later) > kDroppedTokens &&
            common_before(later) + kDroppedTokens >= tokens &&
            entries_[other].member.tokens > tokens + kDroppedTokens)
          followed[i] = other;
      }
    }
  }
}

void ConversationGroups::follow_messages(std::vector<uint32_t>& followed,
                                         std::vector<Group>& groups) const {
  std::vector<std::vector<uint32_t>> members(nodes_.size());
  for (uint32_t i = 0; i < entries_.size(); ++i) {
    if (followed[i] == i) members[entries_[i].node].push_back(i);
  }
  const auto length_of = [&](uint32_t member) {
    const Node& node = nodes_[entries_[member].node];
    return std::pair(node.turns, node.bytes);
  };
  std::vector<bool> was_spoken(nodes_.size());
  std::vector<uint32_t> children(nodes_.size());
  for (size_t n = 1; n < nodes_.size(); ++n) {
    was_spoken[n] = was_spoken[nodes_[n].parent] || !members[n].empty();
    ++children[nodes_[n].parent];
  }
  // These are the member with the longest chat below each node, and whether others branch off.
  std::vector<uint32_t> longest(nodes_.size(), kNobody);
  std::vector<bool> branches(nodes_.size());
  for (auto n = static_cast<uint32_t>(nodes_.size() - 1); n > 0; --n) {
    const bool is_leaf = longest[n] == kNobody;
    for (const uint32_t member : members[n]) {
      if (is_leaf && member == members[n].front()) longest[n] = member;
      if (entries_[member].member.is_named && branches[n]) continue;
      followed[member] = longest[n];
      groups[member].is_tip = is_leaf;
    }

    const uint32_t parent = nodes_[n].parent;
    uint32_t shorter = longest[n];
    if (shorter == kNobody || parent == 0) continue;
    branches[parent] = branches[parent] || branches[n] || longest[parent] != kNobody;
    if (longest[parent] == kNobody || length_of(longest[parent]) < length_of(shorter))
      std::swap(longest[parent], shorter);
    if (shorter == kNobody || entries_[shorter].member.is_named) continue;
    const auto [turns, bytes] = length_of(shorter);
    const uint32_t common_turns = nodes_[parent].turns;
    const bool may_be_edit =
        was_spoken[parent] ||
        (children[parent] == 2 && common_turns >= kTurnsBeyondExamples && 2 * common_turns > turns);
    if (may_be_edit && 2 * nodes_[parent].bytes > bytes) followed[shorter] = longest[parent];
  }
}

std::vector<ConversationGroups::Group> ConversationGroups::finish() const {
  std::vector<uint32_t> followed(entries_.size());
  std::iota(followed.begin(), followed.end(), 0);
  std::vector<Group> groups(entries_.size());
  follow_tokens(followed);
  follow_messages(followed, groups);
  for (uint32_t i = 0; i < followed.size(); ++i) {
    uint32_t& leader = groups[i].leader = i;
    while (followed[leader] != leader) leader = followed[leader];
    for (uint32_t member = i; member != leader;) member = std::exchange(followed[member], leader);
    groups[i].is_tip = groups[i].is_tip || leader == i;
  }
  return groups;
}

}  // namespace kvtrie
