#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

namespace kvtrie {

// This is what one process has claimed of a size limit.
struct DiskClaims {
  uint64_t file_bytes = 0;
  uint64_t reserved_bytes = 0;  // The archive is to leave this much for files.
  // The process found the archive so large at that time, and may now add this much to it.
  uint64_t occupied_bytes = 0;
  int64_t measured_ns = 0;
  uint64_t growth_bytes = 0;
};

// Processes that share an archive tell each other of their claims through this.
class ClaimBoard {
 public:
  virtual ~ClaimBoard() = default;
  virtual void post(const DiskClaims& own) = 0;
  virtual std::vector<DiskClaims> read_others() = 0;
};

// The budget divides the size limit between the archive and the slot files that share its disk.
// Each claims its bytes before it writes them, so together they never pass the limit. Any thread
// may use it.
class DiskBudget {
 public:
  // With a board, the claims of other processes count too. A claim is posted before theirs are
  // read, so two that would not fit together are never both granted.
  explicit DiskBudget(uint64_t max_bytes, ClaimBoard* board = nullptr)
      : max_bytes_(max_bytes), board_(is_bounded() ? board : nullptr) {}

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

  // Says that the archive needs room for a copy, and may itself take only this share of its limit.
  void set_archive_share(double share);
  // Returns whether one more slot file of that size would take the room for that copy.
  bool would_crowd_copy(uint64_t bytes);

  // Leaves no more room for slot files, until the next is noted. Returns whether any was left.
  bool give_up_reserve();

  // Returns what the archive, with any copy of it, may occupy.
  uint64_t archive_limit();
  // Records that the archive occupies this much, and claims up to `growth_bytes` more for it.
  // Returns how many of those it gets.
  uint64_t claim_for_archive(uint64_t occupied_bytes, uint64_t growth_bytes = 0);

 private:
  uint64_t usable_bytes() const;
  void post() const;
  // Returns the claims of all processes, in which the archive's size includes its growth.
  DiskClaims all_claims() const;
  uint64_t limit_locked() const;

  const uint64_t max_bytes_;
  ClaimBoard* const board_;
  std::mutex mutex_;
  DiskClaims own_;
  std::optional<double> archive_share_;
};

}  // namespace kvtrie
