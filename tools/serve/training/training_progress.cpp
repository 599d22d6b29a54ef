#include "tools/serve/training/training_progress.h"

namespace kvtrie {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view kInfix = ".training.";

std::string stem_of(const fs::path& archive, std::optional<uint64_t> key) {
  return fmt::format("{}{}{}", archive.string(), kInfix, key ? fmt::format("{:016x}.", *key) : "");
}

}  // namespace

TrainingProgress::TrainingProgress(const fs::path& archive, DiskBudget& budget,
                                   std::optional<uint64_t> key)
    : draft_path_(stem_of(archive, key) + "kvp"),
      journal_path_(stem_of(archive, key) + "json"),
      budget_(budget) {
  std::error_code missing;
  const uint64_t size_bytes = fs::file_size(draft_path_, missing);
  if (!missing && budget_.claim_for_file(size_bytes)) {
    claimed_bytes_ = size_bytes;
  } else {
    remove_draft();
  }
}

Journal TrainingProgress::journal(const ModelIdentity& model, const SectionKind& kind) const {
  return {journal_path_, fmt::format("{:016x}, {}", model.key(), kind.describe())};
}

std::optional<ProfileFile> TrainingProgress::read_draft(const ModelIdentity& model) const try {
  ProfileFile draft = ProfileFile::read(*local_file_system().open(draft_path_, Access::kRead));
  return draft.profile().identity.is_same_model(model) ? std::optional(std::move(draft))
                                                       : std::nullopt;
} catch (const Error&) {
  return std::nullopt;  // It is missing or damaged, and is fitted again.
}

void TrainingProgress::keep_draft(const ProfileFile& draft) {
  remove_draft();
  if (!budget_.claim_for_file(draft.profile().size_bytes())) return;
  claimed_bytes_ = draft.profile().size_bytes();
  const std::unique_ptr<File> file = local_file_system().create(draft_path_);
  draft.write(*file);
  file->publish(true);
}

void TrainingProgress::remove_draft() {
  std::error_code ignored;
  fs::remove(draft_path_, ignored);
  budget_.release_from_file(std::exchange(claimed_bytes_, 0));
}

void TrainingProgress::clear_all(const fs::path& archive) {
  const std::string start = stem_of(archive.filename(), std::nullopt);
  std::error_code ignored;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(fs::absolute(archive).parent_path(), ignored)) {
    const fs::path& file = entry.path();
    if (file.filename().string().starts_with(start) &&
        (file.extension() == ".kvp" || file.extension() == ".json"))
      fs::remove(file, ignored);
  }
}

void TrainingProgress::clear() {
  std::error_code ignored;
  fs::remove(journal_path_, ignored);
  remove_draft();
}

}  // namespace kvtrie
