#include "tools/library/disk_budget.h"

#include <algorithm>
#include <utility>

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

uint64_t DiskBudget::limit_locked() const {
  return left_of(usable_bytes(), std::max(reserved_bytes_, file_bytes_));
}

bool DiskBudget::claim_for_file(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (is_bounded() && bytes > left_of(usable_bytes(), archive_bytes_ + file_bytes_)) return false;
  file_bytes_ += bytes;
  return true;
}

void DiskBudget::release_from_file(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  file_bytes_ -= bytes;
}

void DiskBudget::note_file(uint64_t bytes, uint64_t most_bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > most_bytes) return;
  reserved_bytes_ = std::max(reserved_bytes_ - reserved_bytes_ / kDecayPart,
                             std::min(bytes + bytes / kGrowthPart, most_bytes));
}

bool DiskBudget::demand_room(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const uint64_t most_bytes = usable_bytes() / 2;
  if (bytes > most_bytes) return false;
  reserved_bytes_ = std::max(reserved_bytes_, std::min(file_bytes_ + bytes, most_bytes));
  return true;
}

bool DiskBudget::give_up_reserve() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(reserved_bytes_, 0) != 0;
}

uint64_t DiskBudget::archive_limit() {
  const std::scoped_lock lock(mutex_);
  return limit_locked();
}

uint64_t DiskBudget::claim_for_archive(uint64_t occupied_bytes, uint64_t growth_bytes) {
  const std::scoped_lock lock(mutex_);
  const uint64_t granted = std::min(growth_bytes, left_of(limit_locked(), occupied_bytes));
  archive_bytes_ = occupied_bytes + granted;
  return granted;
}

}  // namespace kvtrie
