#pragma once

#include <functional>

#include "format/compact/footprint.h"

namespace kvtrie {

// Tells for each share of a footprint whether one session alone holds it, while sessions are given
// up one by one. A share's owner changes at most twice, from several to one to nobody, so giving up
// all sessions takes time in step with the size of the footprint.
class Ownership {
 public:
  // Any other owner is an index into Footprint::sessions.
  static constexpr uint32_t kNobody = UINT32_MAX;
  static constexpr uint32_t kSeveral = UINT32_MAX - 1;

  explicit Ownership(const Footprint& footprint);

  uint32_t owner(uint32_t share) const { return tallies_[share].owner; }

  // Calls `on_inherit` for each share that another session then holds alone.
  using OnInherit = std::function<void(uint32_t heir, uint32_t share)>;
  void give_up(uint32_t session, const OnInherit& on_inherit);

 private:
  // A share is claimed by each session that names it, and by the owner of each share that needs it.
  // The claims of single sessions all come from the same one just if their variance is 0.
  struct Tally {
    uint32_t owner = kNobody;
    uint64_t several = 0;
    uint64_t singles = 0;
    uint64_t sum = 0;
    uint64_t sum_of_squares = 0;

    void move_claim(uint32_t from, uint32_t to);
    uint32_t claimant() const;
  };

  void settle(std::vector<uint32_t> changed, const OnInherit& on_inherit);

  const Footprint& footprint_;
  std::vector<Tally> tallies_;
};

}  // namespace kvtrie
