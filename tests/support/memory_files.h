#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "format/os/file.h"

namespace kvtrie::test {

enum class Fault : uint8_t {
  kOnce,     // one call fails; a write stops half way
  kForGood,  // that call and all later ones fail, as on a dead disk or in a killed process
  kDiskFull  // from that call on, whatever needs more space fails
};

// A file system in memory that fails on request, and knows what a power cut would leave of it.
class MemoryFiles final : public FileSystem {
 public:
  MemoryFiles() = default;
  // A copy with no fault set and no file open.
  MemoryFiles(const MemoryFiles& other);
  MemoryFiles& operator=(const MemoryFiles&) = delete;

  // These bypass faults, and what they write is durable.
  void put(const std::string& path, Bytes bytes);
  const Bytes& get(const std::string& path) const { return names_.at(path)->data; }
  std::vector<std::string> names() const;

  void fail_at(size_t call, Fault fault);
  void stop_failing() { fail_at(SIZE_MAX, Fault::kOnce); }
  bool has_failed() const { return calls_ > failing_call_; }
  // Runs before each call, with that call's name. It may use the file system itself.
  void before_each_call(std::function<void(std::string_view)> hook) { hook_ = std::move(hook); }
  void forbid_holes() { has_holes_ = false; }
  void set_free_bytes(uint64_t bytes) { free_bytes_ = bytes; }

  // Of what was never synced, each 512-byte sector is lost, kept or torn, in any order.
  void cut_power(std::mt19937_64& random);

  std::unique_ptr<File> open(const std::filesystem::path& path, Access access) override;
  std::unique_ptr<File> create(const std::filesystem::path& path) override;
  std::optional<FileStatus> status(const std::filesystem::path& path) override;
  void remove(const std::filesystem::path& path) override;
  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override;
  void sync_name(const std::filesystem::path& path) override;
  uint64_t free_bytes_beside(const std::filesystem::path& path) override;

 private:
  class OpenFile;
  // A write, or with no bytes a change of size.
  struct Change {
    uint64_t offset;
    Bytes bytes;
  };
  struct Node {
    uint64_t inode = 0;
    int64_t version = 0;
    bool locked = false;
    Bytes data;
    Bytes durable;
    std::vector<Change> unsynced;
  };
  using Names = std::map<std::string, std::shared_ptr<Node>>;

  static void apply(const Change& change, Bytes& data);
  std::shared_ptr<Node> new_node();
  bool next_call_fails(std::string_view call, bool needs_space);
  void begin_call(std::string_view call, const std::filesystem::path& path,
                  bool needs_space = false);

  std::recursive_mutex mutex_;
  Names names_;
  Names durable_names_;
  uint64_t inodes_ = 0;
  bool has_holes_ = true;
  size_t calls_ = 0;
  size_t failing_call_ = SIZE_MAX;
  Fault fault_ = Fault::kOnce;
  uint64_t free_bytes_ = uint64_t{1} << 40;
  std::function<void(std::string_view)> hook_;
};

}  // namespace kvtrie::test
