#include "tools/library/disk_budget.h"

#include <algorithm>
#include <utility>

#include "format/records/session.h"

namespace kvtrie {
namespace {

// An eviction writes a new index before it frees anything, and the file system has its own records
// of a file. Together they take under 1% even with tiny sessions, and this part is kept for them.
constexpr uint64_t kSlackPart = 64;
constexpr uint64_t kLeastSlackBytes = 32 << 10;
// A conversation's next slot file is larger than its last, by up to this part as a rule.
constexpr uint64_t kGrowthPart = 8;
// The room that is left for slot files falls by this part with each smaller one.
constexpr uint64_t kDecayPart = 16;

uint64_t left_of(uint64_t total, uint64_t used) { return total - std::min(total, used); }

}  // namespace

uint64_t DiskBudget::usable_bytes() const {
  return left_of(max_bytes_, max_bytes_ / kSlackPart + kLeastSlackBytes);
}

void DiskBudget::post() const {
  if (board_ != nullptr) board_->post(own_);
}

DiskClaims DiskBudget::all_claims() const {
  std::vector<DiskClaims> each =
      board_ != nullptr ? board_->read_others() : std::vector<DiskClaims>();
  each.push_back(own_);
  DiskClaims all{.occupied_bytes =
                     std::ranges::max(each, {}, &DiskClaims::measured_ns).occupied_bytes};
  for (const DiskClaims& claims : each) {
    all.file_bytes += claims.file_bytes;
    all.reserved_bytes = std::max(all.reserved_bytes, claims.reserved_bytes);
    if (claims.growth_bytes != 0)
      all.occupied_bytes =
          std::max(all.occupied_bytes, claims.occupied_bytes + claims.growth_bytes);
  }
  return all;
}

uint64_t DiskBudget::limit_locked() const {
  const DiskClaims all = all_claims();
  return left_of(usable_bytes(), std::max(all.reserved_bytes, all.file_bytes));
}

bool DiskBudget::claim_for_file(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  own_.file_bytes += bytes;
  post();
  const DiskClaims all = all_claims();
  if (!is_bounded() || bytes == 0 || all.file_bytes <= left_of(usable_bytes(), all.occupied_bytes))
    return true;
  own_.file_bytes -= bytes;
  post();
  return false;
}

void DiskBudget::release_from_file(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  own_.file_bytes -= bytes;
  post();
}

void DiskBudget::note_file(uint64_t bytes, uint64_t most_bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > most_bytes) return;
  own_.reserved_bytes = std::max(own_.reserved_bytes - own_.reserved_bytes / kDecayPart,
                                 std::min(bytes + bytes / kGrowthPart, most_bytes));
  post();
}

bool DiskBudget::demand_room(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const uint64_t most_bytes = usable_bytes() / 2;
  if (bytes > most_bytes) return false;
  own_.reserved_bytes =
      std::max(own_.reserved_bytes, std::min(all_claims().file_bytes + bytes, most_bytes));
  post();
  return true;
}

void DiskBudget::set_archive_share(double share) {
  const std::scoped_lock lock(mutex_);
  archive_share_ = share;
}

bool DiskBudget::would_crowd_copy(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (!archive_share_ || bytes == 0) return false;
  const DiskClaims all = all_claims();
  const auto with_copy =
      static_cast<uint64_t>(static_cast<double>(all.occupied_bytes) / *archive_share_);
  return all.file_bytes + bytes > std::max(all.reserved_bytes, left_of(usable_bytes(), with_copy));
}

bool DiskBudget::give_up_reserve() {
  const std::scoped_lock lock(mutex_);
  const bool had_any = std::exchange(own_.reserved_bytes, 0) != 0;
  post();
  return had_any;
}

uint64_t DiskBudget::archive_limit() {
  const std::scoped_lock lock(mutex_);
  return limit_locked();
}

uint64_t DiskBudget::claim_for_archive(uint64_t occupied_bytes, uint64_t growth_bytes) {
  const std::scoped_lock lock(mutex_);
  own_.occupied_bytes = occupied_bytes;
  own_.measured_ns = now_ns();
  own_.growth_bytes = std::min(growth_bytes, left_of(max_bytes_, occupied_bytes));
  post();
  if (own_.growth_bytes == 0) return 0;
  own_.growth_bytes = std::min(own_.growth_bytes, left_of(limit_locked(), occupied_bytes));
  post();
  return own_.growth_bytes;
}

}  // namespace kvtrie
