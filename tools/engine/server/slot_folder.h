#pragma once

#include <atomic>

#include "format/os/file.h"
#include "tools/library/disk_budget.h"

namespace kvtrie {

// A slot file is what the server saves a slot to, or restores one from. Only this user can read it.
// It is removed with this object, and is locked until then, which tells other proxies that it is in
// use.
class SlotFile {
 public:
  // It lies at `path`. If `link` is another path, that leads to it. `release` gives room back.
  SlotFile(const std::filesystem::path& path, std::filesystem::path link, uint64_t claimed_bytes,
           std::function<void(uint64_t bytes)> release);
  ~SlotFile();
  SlotFile(const SlotFile&) = delete;
  SlotFile& operator=(const SlotFile&) = delete;

  File& file() { return *file_; }
  // Makes the file appear in the server's folder, and returns its name there.
  std::string publish();
  // Gives back the room that the file has turned out not to need.
  void trim_claim();

 private:
  std::unique_ptr<File> file_;
  std::filesystem::path link_;
  uint64_t claimed_bytes_;
  std::function<void(uint64_t)> release_;
  bool is_published_ = false;
};

// Removes the slot files that dead processes have left in the folder, and in memory.
void remove_stale_slot_files(const std::filesystem::path& folder);

// This is the slot folder of a server that kvtrie starts, if the user names none. It is removed
// with this object, if it is empty by then.
class PrivateFolder {
 public:
  explicit PrivateFolder(std::filesystem::path path);
  ~PrivateFolder();
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // Leaves the folder to others that use it.
  void keep() { path_.clear(); }

 private:
  std::filesystem::path path_;
};

// The server reads and writes slot files only in its own folder. A slot file takes many times the
// bytes that its save adds to the archive, so where memory allows, the file lies there and the
// folder has a symbolic link to it. Any thread may use this.
class SlotFolder {
 public:
  // Removes the files that a killed proxy has left. Without `prefers_memory`, only those files go
  // to memory for which the budget has too little room.
  SlotFolder(std::filesystem::path folder, bool prefers_memory,
             const std::filesystem::path& archive, DiskBudget& budget);

  const std::filesystem::path& path() const { return folder_; }
  // Returns a file that may grow to that size, or null if there is no room for it now.
  std::shared_ptr<SlotFile> create(uint64_t bytes);
  // Has room kept on the disk for files like this one, if they are meant to go there.
  void expect_more_like(uint64_t bytes);

  // A server that does not share this process's files cannot follow a link. So memory is used only
  // once `save_into`, which throws if it fails, has worked on a file there.
  void try_memory(uint64_t bytes, const std::function<void(SlotFile&)>& save_into);

 private:
  std::shared_ptr<SlotFile> create_in_folder(uint64_t bytes);
  std::shared_ptr<SlotFile> create_in_memory(uint64_t bytes);

  std::filesystem::path folder_;
  bool prefers_memory_;
  DiskBudget& budget_;
  bool shares_disk_ = true;
  std::optional<std::filesystem::path> memory_;
  std::atomic<bool> uses_memory_ = false;
  std::atomic<uint64_t> memory_bytes_ = 0;
};

}  // namespace kvtrie
