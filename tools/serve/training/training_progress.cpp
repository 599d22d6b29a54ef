#include "tools/serve/training/training_progress.h"

namespace kvtrie {

namespace fs = std::filesystem;

TrainingProgress::TrainingProgress(const fs::path& archive, ModelIdentity model,
                                   const SectionKind& kind, DiskBudget& budget)
    : draft_path_(archive.string() + ".training.kvp"),
      model_(std::move(model)),
      budget_(budget),
      journal_(archive.string() + ".training.json",
               fmt::format("{:016x}, {}", model_.key(), kind.describe())) {}

std::optional<ProfileFile> TrainingProgress::read_draft() {
  std::optional<ProfileFile> draft;
  try {
    draft = ProfileFile::read(*local_file_system().open(draft_path_, Access::kRead));
  } catch (const Error&) {
    draft.reset();  // It is missing or damaged, and is fitted again.
  }
  if (draft && !draft->profile().identity.is_same_model(model_)) draft.reset();
  if (draft && budget_.claim_for_file(draft->profile().size_bytes())) {
    claimed_bytes_ = draft->profile().size_bytes();
  } else {
    std::error_code ignored;
    fs::remove(draft_path_, ignored);
  }
  return draft;
}

void TrainingProgress::keep_draft(const ProfileFile& draft) {
  if (!budget_.claim_for_file(draft.profile().size_bytes())) return;
  claimed_bytes_ = draft.profile().size_bytes();
  const std::unique_ptr<File> file = local_file_system().create(draft_path_);
  draft.write(*file);
  file->publish(true);
}

void TrainingProgress::clear() {
  journal_.clear();
  std::error_code ignored;
  fs::remove(draft_path_, ignored);
  budget_.release_from_file(std::exchange(claimed_bytes_, 0));
}

}  // namespace kvtrie
