#pragma once

#include "format/container/profile_file.h"
#include "tools/engine/training/journal.h"
#include "tools/library/disk_budget.h"

namespace kvtrie {

// This keeps what the trainer has done so far in two files beside the archive, so that it can go on
// after a restart: the results of its probes and trials, and the **draft**, which is the profile
// before it is calibrated.
class TrainingProgress {
 public:
  // What the files have of another model, or of rows of another shape, is passed over.
  TrainingProgress(const std::filesystem::path& archive, ModelIdentity model,
                   const SectionKind& kind, DiskBudget& budget);
  ~TrainingProgress() { budget_.release_from_file(claimed_bytes_); }
  TrainingProgress(const TrainingProgress&) = delete;
  TrainingProgress& operator=(const TrainingProgress&) = delete;

  Journal& journal() { return journal_; }
  std::optional<ProfileFile> read_draft();
  // The draft counts against the size limit, and is not kept if there is no room for it.
  void keep_draft(const ProfileFile& draft);
  // Removes both files.
  void clear();

 private:
  std::filesystem::path draft_path_;
  ModelIdentity model_;
  DiskBudget& budget_;
  Journal journal_;
  uint64_t claimed_bytes_ = 0;
};

}  // namespace kvtrie
