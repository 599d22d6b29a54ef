#pragma once

#include <map>
#include <set>

#include "format/compact/footprint.h"
#include "format/session/session_reader.h"

namespace kvtrie {

// Tells how many of a session's tokens would have to be computed again without it, while sessions
// are removed one by one. Another session can supply them if it has the same model, format and
// cache types, is trusted at least as far, and can be continued from there. Most caches can be cut
// short anywhere, but a recurrent state or a window that has moved on serves only at its end and
// its checkpoints.
//
// Asking a session's format takes time with its tokens. So one session of each layout is asked
// whether such caches can be cut short, and any other only before it is said to supersede one.
class PrefixSupply {
 public:
  struct Loss {
    uint32_t tokens = 0;
    std::optional<uint32_t> successor;  // This session supplies all the tokens.
  };

  // Sessions are numbered as in the footprint.
  PrefixSupply(Archive& archive, Runtime& runtime, const Footprint& footprint);

  Loss loss_without(uint32_t session);
  void remove(uint32_t session);

 private:
  static constexpr uint32_t kNone = UINT32_MAX;
  // Sessions in the trie's order, as pairs of a run's rank and a session.
  using Line = std::set<std::pair<uint32_t, uint32_t>>;
  // A search by prefix trusts a session by its origin, and by whether it is lossy.
  using Trust = std::pair<Origin, bool>;
  struct Lines {
    Line all;
    Line rewinding;
  };
  // These are the sessions that may stand in for one another, as far as they are trusted.
  using Family = std::map<Trust, Lines>;
  struct Member {
    Family* family = nullptr;  // This is null if no search by prefix finds the session.
    Forest::Node end = Forest::kRoot;
    Trust trust;
    uint32_t above = kNone;     // This is the nearest of its family that ends on its path.
    bool rewinds = false;       // Caches of its layout can be cut short anywhere.
    bool is_confirmed = false;  // This one has been seen to allow that, too.
    bool is_removed = false;
  };

  std::pair<uint32_t, uint32_t> key_of(uint32_t session) const {
    return {footprint_.runs.rank(members_[session].end), session};
  }
  void link_ancestors();
  uint32_t live_ancestor(uint32_t session);
  std::vector<uint32_t> candidates_for(uint32_t session);
  uint32_t supplied_by(uint32_t other, uint32_t session);
  std::optional<uint32_t> ask(uint32_t session, uint32_t wanted);

  Archive& archive_;
  SessionReader reader_;
  const Footprint& footprint_;
  std::map<std::tuple<uint64_t, const void*, Digest>, Family> families_;
  std::vector<Member> members_;
  std::map<std::pair<uint32_t, uint32_t>, std::optional<uint32_t>> answers_;
};

}  // namespace kvtrie
