#pragma once

#include <cstdint>
#include <mutex>

namespace kvtrie {

// The budget divides the size limit between the archive and the slot files that share its disk.
// Each claims its bytes before it writes them, so together they never pass the limit. Any thread
// may use it.
class DiskBudget {
 public:
  explicit DiskBudget(uint64_t max_bytes) : max_bytes_(max_bytes) {}

  bool is_bounded() const { return max_bytes_ != UINT64_MAX; }
  uint64_t max_bytes() const { return max_bytes_; }

  // Returns false if there is no room for a slot file of that size.
  bool claim_for_file(uint64_t bytes);
  void release_from_file(uint64_t bytes);
  // The archive is to leave room for such a file, though never more than `most_bytes`. What it
  // leaves falls again slowly as smaller ones are noted.
  void note_file(uint64_t bytes, uint64_t most_bytes);
  // The archive is to leave room for such a file beside the present ones. Returns false if that
  // would take more than half of the limit.
  bool demand_room(uint64_t bytes);

  // Leaves no more room for slot files, until the next is noted. Returns whether any was left.
  bool give_up_reserve();

  // Returns what the archive, with any copy of it, may occupy.
  uint64_t archive_limit();
  // Records that the archive occupies this much, and claims up to `growth_bytes` more for it.
  // Returns how many of those it gets.
  uint64_t claim_for_archive(uint64_t occupied_bytes, uint64_t growth_bytes = 0);

 private:
  uint64_t usable_bytes() const;
  uint64_t limit_locked() const;

  const uint64_t max_bytes_;
  std::mutex mutex_;
  uint64_t archive_bytes_ = 0;
  uint64_t file_bytes_ = 0;
  uint64_t reserved_bytes_ = 0;
};

}  // namespace kvtrie
