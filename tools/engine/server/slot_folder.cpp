#include "tools/engine/server/slot_folder.h"

#include <random>

#include "codec/error.h"
#include "format/container/header.h"
#include "format/os/resources.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "kvtrie-serve-";
// While memory can take the others, room is kept on the disk only for files up to this part of the
// size limit. With no memory it is kept for any that leaves as much for the archive.
constexpr uint64_t kReservedPartBesideMemory = 8;
// A file that is larger than this part of the limit may leave the archive no room to store it.
constexpr uint64_t kCrowdingPart = 3;

std::string new_name() {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}.slot", kPrefix, random(), random());
}

uint64_t whole_sectors(uint64_t bytes) {
  return (bytes + kSectorBytes - 1) / kSectorBytes * kSectorBytes;
}

void remove_stale(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.path().filename().string().starts_with(kPrefix) ||
        entry.path().extension() != ".slot")
      continue;
    try {
      // NFS locks only a file that is open for writing.
      if (!entry.exists(ignored) || local_file_system().open(entry, Access::kWrite)->lock(false))
        fs::remove(entry, ignored);
    } catch (const Error&) {
      continue;  // The file is another user's.
    }
  }
}

}  // namespace

void remove_stale_slot_files(const fs::path& folder) {
  if (const std::optional<fs::path> memory = memory_folder()) remove_stale(*memory);
  remove_stale(folder);
}

SlotFile::SlotFile(const fs::path& path, fs::path link, uint64_t claimed_bytes,
                   std::function<void(uint64_t)> release)
    : link_(std::move(link)), claimed_bytes_(claimed_bytes), release_(std::move(release)) {
  try {
    file_ = local_file_system().create(path);
    file_->lock(true);
  } catch (const Error&) {
    release_(claimed_bytes_);
    throw;
  }
}

SlotFile::~SlotFile() {
  std::error_code ignored;
  if (is_published_) {
    fs::remove(link_, ignored);
    fs::remove(file_->path(), ignored);
  }
  file_.reset();
  release_(claimed_bytes_);
}

std::string SlotFile::publish() {
  if (is_published_) return link_.filename().string();
  is_published_ = file_->publish(false);
  if (!is_published_) fail(ErrorKind::kIo, "{} exists already", file_->path().string());
  std::error_code error;
  if (link_ != file_->path()) fs::create_symlink(file_->path(), link_, error);
  if (error) fail(ErrorKind::kIo, "cannot create {}: {}", link_.string(), error.message());
  return link_.filename().string();
}

void SlotFile::trim_claim() {
  const uint64_t needed = std::min(claimed_bytes_, whole_sectors(file_->size()));
  release_(std::exchange(claimed_bytes_, needed) - needed);
}

PrivateFolder::PrivateFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  fs::create_directory(path_, error);
  if (!error) fs::permissions(path_, fs::perms::owner_all, error);
  if (error) {
    fail(ErrorKind::kIo, Remedy::kGiveSlotFolder, "cannot create the folder {}: {}", path_.string(),
         error.message());
  }
}

PrivateFolder::~PrivateFolder() {
  std::error_code ignored;
  fs::remove(path_, ignored);
}

SlotFolder::SlotFolder(fs::path folder, bool prefers_memory, const fs::path& archive,
                       DiskBudget& budget)
    : folder_(std::move(folder)),
      prefers_memory_(prefers_memory),
      budget_(budget),
      memory_(memory_folder()) {
  const auto device_of = [](const fs::path& path) {
    return local_file_system().status(path).value_or(FileStatus()).device;
  };
  const uint64_t device = device_of(fs::weakly_canonical(fs::absolute(archive)).parent_path());
  shares_disk_ = device_of(folder_) == device;
  remove_stale_slot_files(folder_);
  const bool is_needed = prefers_memory_ || (shares_disk_ && budget_.is_bounded());
  if (memory_ && (!is_needed || device_of(*memory_) == device)) memory_.reset();
}

std::shared_ptr<SlotFile> SlotFolder::create(uint64_t bytes) {
  bytes = whole_sectors(bytes);
  // Somebody may have removed the folder, which is empty most of the time.
  std::error_code ignored;
  if (fs::create_directory(folder_, ignored))
    fs::permissions(folder_, fs::perms::owner_all, ignored);
  const bool would_crowd_archive = shares_disk_ && bytes > budget_.max_bytes() / kCrowdingPart;
  const bool tries_memory_first = prefers_memory_ || would_crowd_archive;
  std::shared_ptr<SlotFile> file = tries_memory_first ? nullptr : create_in_folder(bytes);
  if (!file && uses_memory_) file = create_in_memory(bytes);
  return file || !tries_memory_first ? file : create_in_folder(bytes);
}

std::shared_ptr<SlotFile> SlotFolder::create_in_folder(uint64_t bytes) {
  const uint64_t claimed = shares_disk_ ? bytes : 0;
  if (claimed != 0 && !budget_.claim_for_file(claimed)) return nullptr;
  const fs::path path = folder_ / new_name();
  return std::make_shared<SlotFile>(path, path, claimed,
                                    [this](uint64_t freed) { budget_.release_from_file(freed); });
}

std::shared_ptr<SlotFile> SlotFolder::create_in_memory(uint64_t bytes) {
  const std::string name = new_name();
  const auto release = [this](uint64_t freed) { memory_bytes_ -= freed; };
  // The other half is left to the server, which may need as much again for its own cache.
  const uint64_t room =
      std::min(available_memory(), local_file_system().free_bytes_beside(*memory_ / name)) / 2;
  if (memory_bytes_.fetch_add(bytes) + bytes <= room)
    return std::make_shared<SlotFile>(*memory_ / name, folder_ / name, bytes, release);
  release(bytes);
  return nullptr;
}

void SlotFolder::expect_more_like(uint64_t bytes) {
  if (!shares_disk_ || !budget_.is_bounded()) return;
  const bool goes_to_disk = !prefers_memory_ || !uses_memory_;
  budget_.note_file(goes_to_disk ? bytes : 0,
                    budget_.max_bytes() / (uses_memory_ ? kReservedPartBesideMemory : 2));
}

void SlotFolder::try_memory(uint64_t bytes, const std::function<void(SlotFile&)>& save_into) try {
  uses_memory_ = false;
  const std::shared_ptr<SlotFile> file = memory_ ? create_in_memory(whole_sectors(bytes)) : nullptr;
  if (!file) return;
  save_into(*file);
  uses_memory_ = true;
} catch (const Error& error) {
  if (error.kind() == ErrorKind::kInterrupted) throw;
}

}  // namespace kvtrie
