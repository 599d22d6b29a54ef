// A chat leaves a session for each turn that was saved, and more for retries and edits. This tells
// which sessions are one **conversation**. Replies play no part, since they are sampled, and
// templates rewrite them. So a chat is known by its other messages, and is the same conversation
// as:
//
//   a chat that goes on from it;
//   or a longer one that has more than half of the text of its turns, as after a late edit.
//
// Two chats that both begin with "Hello" thus stay apart. A text that is no chat belongs to the one
// that goes on from it. Sessions that their user has named are only joined where there is no
// choice: a document is no part of any of the several questions that were asked about it.
#pragma once

#include <unordered_map>

#include "format/hash/digest.h"
#include "tools/library/transcript.h"

namespace kvtrie {

class ConversationGroups {
 public:
  struct Member {
    // Only sessions of one family can be one conversation.
    uint64_t family = 0;
    bool is_named = false;
    uint32_t tokens = 0;
    uint32_t common = 0;  // The member before begins with this many of the same tokens.
  };

  struct Group {
    uint32_t leader = 0;  // All members of a conversation have the same.
    bool is_tip = false;  // No other member goes on from this one.
  };

  // Members must come by family, and then in the order of the trie. The transcript is null if the
  // text is unknown. `kept_messages` is what its `read` has returned for this member.
  void add(const Member& member, const Transcript* transcript, size_t kept_messages);

  // Returns a hash of the last member's family and text, up to the end of the user's first message.
  // It is 0 if there is no such message.
  uint64_t opening() const { return nodes_[entries_.back().node].opening; }

  std::vector<Group> finish() const;

 private:
  // The nodes form a trie of messages, in which parents come first. Node 0 is no chat.
  struct Node {
    uint32_t parent = 0;
    uint64_t hash = 0;
    uint64_t opening = 0;
    // These count the messages and their bytes, from the user's first one on.
    uint32_t turns = 0;
    uint64_t bytes = 0;
  };

  struct Entry {
    Member member;
    uint32_t node = 0;
    bool has_messages = false;
    bool ends_in_reply = false;
  };

  uint32_t child_of(uint32_t parent, uint64_t family, Transcript::Role role, std::string_view text);
  // These set the members that others follow. One that follows nobody has its own number.
  void follow_tokens(std::vector<uint32_t>& followed) const;
  void follow_messages(std::vector<uint32_t>& followed, std::vector<Group>& groups) const;

  std::vector<Node> nodes_{Node()};
  std::unordered_map<uint64_t, uint32_t> node_by_hash_;
  std::vector<uint32_t> path_;  // This has the node after each message of the last member.
  std::vector<Entry> entries_;
};

}  // namespace kvtrie
