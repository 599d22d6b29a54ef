#include "format/compact/ownership.h"

namespace kvtrie {

void Ownership::Tally::move_claim(uint32_t from, uint32_t to) {
  // The counts wrap around, so adding the largest number takes one away.
  for (const auto& [claimant, change] : {std::pair(from, UINT64_MAX), std::pair(to, UINT64_C(1))}) {
    if (claimant == kSeveral) several += change;
    if (claimant == kSeveral || claimant == kNobody) continue;
    singles += change;
    sum += change * claimant;
    sum_of_squares += change * claimant * claimant;
  }
}

uint32_t Ownership::Tally::claimant() const {
  if (several != 0) return kSeveral;
  if (singles == 0) return kNobody;
  const uint64_t mean = sum / singles;
  const bool is_one = sum == singles * mean && sum_of_squares == sum * mean;
  return is_one ? static_cast<uint32_t>(mean) : kSeveral;
}

Ownership::Ownership(const Footprint& footprint)
    : footprint_(footprint), tallies_(footprint.shares.size()) {
  // Every share that is held at all is first taken to have several owners.
  std::vector<uint32_t> held;
  const auto claim = [&](uint32_t share, uint32_t claimant) {
    tallies_[share].move_claim(kNobody, claimant);
    if (std::exchange(tallies_[share].owner, kSeveral) == kNobody) held.push_back(share);
  };
  for (uint32_t s = 0; s < footprint.sessions.size(); ++s) {
    for (const uint32_t share : footprint.sessions[s].shares) claim(share, s);
  }
  for (size_t next = 0; next < held.size();) {
    for (const uint32_t needed : footprint.shares[held[next++]].needs) claim(needed, kSeveral);
  }
  settle(std::move(held), [](uint32_t, uint32_t) {});
}

void Ownership::settle(std::vector<uint32_t> changed, const OnInherit& on_inherit) {
  while (!changed.empty()) {
    const uint32_t share = changed.back();
    changed.pop_back();
    const uint32_t now = tallies_[share].claimant();
    const uint32_t before = std::exchange(tallies_[share].owner, now);
    if (before == now) continue;
    if (now != kNobody) on_inherit(now, share);
    for (const uint32_t needed : footprint_.shares[share].needs) {
      tallies_[needed].move_claim(before, now);
      changed.push_back(needed);
    }
  }
}

void Ownership::give_up(uint32_t session, const OnInherit& on_inherit) {
  const std::vector<uint32_t>& shares = footprint_.sessions[session].shares;
  for (const uint32_t share : shares) tallies_[share].move_claim(session, kNobody);
  settle(shares, on_inherit);
}

}  // namespace kvtrie
