#include "tools/serve/llama/slot_file.h"

#include <random>

#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "kvtrie-serve-";

}  // namespace

SlotFile::SlotFile(const fs::path& folder) {
  std::random_device random;
  file_ = local_file_system().create(
      folder / fmt::format("{}{:08x}{:08x}.slot", kPrefix, random(), random()));
  file_->lock(true);
}

SlotFile::~SlotFile() {
  std::error_code ignored;
  if (published_) fs::remove(file_->path(), ignored);
}

void SlotFile::remove_stale(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.path().filename().native().starts_with(kPrefix) ||
        entry.path().extension() != ".slot")
      continue;
    try {
      // NFS locks only a file that is open for writing.
      if (local_file_system().open(entry, Access::kWrite)->lock(false)) fs::remove(entry, ignored);
    } catch (const Error&) {
      continue;  // The file is another user's.
    }
  }
}

std::string SlotFile::publish() {
  published_ = file_->publish(false);
  if (!published_) fail(ErrorKind::kIo, "{} exists already", file_->path().string());
  return file_->path().filename();
}

// The server writes into the file that is already there, so the file keeps its private mode.
std::optional<Import> SlotFile::save_from(const LlamaClient& client, uint32_t slot) {
  const SlotSave saved = client.save(slot, publish());
  if (saved.size_bytes == 0) {
    fail(ErrorKind::kCorrupt,
         "the server could not write {}; it needs room there, and must run as this user",
         file_->path().string());
  }
  if (file_->size() == 0) {
    fail(ErrorKind::kInvalidArgument,
         "the server saved {} to another folder than {}; give its --slot-save-path as --slot-dir",
         file_->path().filename().string(), file_->path().parent_path().string());
  }
  if (saved.tokens == 0) return std::nullopt;
  Import import = import_file(*file_);
  if (file_->size() != saved.size_bytes || import.info.cut_short)
    fail(ErrorKind::kCorrupt, "the server's file is cut short");
  if (!import.llama)
    fail(ErrorKind::kUnsupported, "the server's file is in a layout that kvtrie does not know");
  const std::vector<CellGroup>& groups = import.llama->body.front().groups;
  const auto end_of = [](const PositionRun& run) { return run.first_position + run.count; };
  if (import.llama->tokens != saved.tokens || groups.size() != 1 || groups.front().cells == 0 ||
      (import.llama->media == 0 && end_of(groups.front().runs.back()) != saved.tokens))
    fail(ErrorKind::kCorrupt, "the cells in the server's file do not agree with its tokens");
  return import;
}

void SlotFile::restore_into(const LlamaClient& client, uint32_t slot, uint32_t tokens) {
  if (const uint32_t restored = client.restore(slot, publish()); restored != tokens) {
    client.erase(slot);
    fail(ErrorKind::kUnsupported, "the server took {} of its {} tokens", restored, tokens);
  }
}

}  // namespace kvtrie
