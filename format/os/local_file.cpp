// FileSystem on Linux.

#include "format/os/local_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <cstdio>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#include "codec/error.h"
#include "format/hash/digest.h"
#include "format/os/file_lock.h"
#include "format/os/temporary_file.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kNanosecondsPerSecond = 1'000'000'000;
constexpr mode_t kPrivate = 0600;
// On SMB a writer locks the whole file for a few round trips (file_lock.cpp), and a reader waits
// that out. A lock that outlasts these two seconds is one that will be held for long.
constexpr int kMaxLockedReads = 100;
constexpr std::chrono::milliseconds kLockedReadDelay{20};

[[noreturn]] void fail_io(std::string_view action, const fs::path& path, int error = errno) {
  const bool full = error == ENOSPC || error == EDQUOT;
  fail(ErrorKind::kIo, "cannot {} {}: {}{}", action, path.string(),
       std::generic_category().message(error), full ? "; free some space and try again" : "");
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

FileStatus status_from(const struct stat& info) {
  // Wraps instead of overflowing for a date beyond the year 2262.
  const auto nanoseconds = [](timespec time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * kNanosecondsPerSecond +
                                static_cast<uint64_t>(time.tv_nsec));
  };
  return {.device = info.st_dev,
          .inode = info.st_ino,
          .size_bytes = static_cast<uint64_t>(info.st_size),
          .modified_ns = nanoseconds(info.st_mtim),
          .changed_ns = nanoseconds(info.st_ctim)};
}

class LocalFile final : public File {
 public:
  LocalFile(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}
  LocalFile(TemporaryFile file, fs::path path)
      : descriptor_(file.descriptor.release()),
        path_(std::move(path)),
        temporary_(std::move(file.name)),
        is_locked_(file.is_locked) {}
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;
  ~LocalFile() override {
    syncer_ = {};
    if (!temporary_.empty()) unlink(temporary_.c_str());
    close(descriptor_);
  }

  const fs::path& path() const override { return path_; }

  struct stat info() const {
    struct stat result{};
    if (fstat(descriptor_, &result) != 0) fail_io("examine", path_);
    return result;
  }

  FileStatus status() const override { return status_from(info()); }

  void read(uint64_t offset, ByteSpan bytes) const override {
    for (int locked_reads = 0; !bytes.empty();) {
      const ssize_t done =
          pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (done < 0 && errno == EINTR) continue;
      if (done < 0 && errno == EACCES && has_mandatory_locks(descriptor_)) {
        if (++locked_reads > kMaxLockedReads) {
          fail(ErrorKind::kIo,
               "cannot read {}: another program has locked it, which on SMB stops readers too; "
               "try again when that has finished",
               path_.string());
        }
        std::this_thread::sleep_for(kLockedReadDelay);
        continue;
      }
      if (done < 0) fail_io("read", path_);
      if (done == 0) {
        fail(ErrorKind::kIo, "{} changed while it was being read; try again once it is written",
             path_.string());
      }
      offset += static_cast<uint64_t>(done);
      bytes = bytes.subspan(static_cast<size_t>(done));
    }
  }

  void write(uint64_t offset, ByteView bytes) override {
    while (!bytes.empty()) {
      const ssize_t done =
          pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (done < 0 && errno == EINTR) continue;
      if (done <= 0) fail_io("write", path_, done == 0 ? ENOSPC : errno);
      offset += static_cast<uint64_t>(done);
      bytes = bytes.subspan(static_cast<size_t>(done));
    }
  }

  int descriptor() const override { return descriptor_; }

  void allocate(uint64_t size_bytes) override {
    // In memory nothing can fragment, and allocating first would visit each page twice.
    if (struct statfs system{};
        fstatfs(descriptor_, &system) == 0 && system.f_type == TMPFS_MAGIC &&
        size_bytes / static_cast<uint64_t>(system.f_bsize) < system.f_bavail)
      return truncate(size_bytes);
    if (size_bytes == 0 || fallocate(descriptor_, 0, 0, static_cast<off_t>(size_bytes)) == 0)
      return;
    if (errno == ENOSPC || errno == EDQUOT) fail_io("write", path_);
    truncate(size_bytes);
  }

  void truncate(uint64_t size_bytes) override {
    if (ftruncate(descriptor_, static_cast<off_t>(size_bytes)) != 0) fail_io("resize", path_);
  }

  bool punch_hole(uint64_t offset, uint64_t size_bytes) override {
    while (fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                     static_cast<off_t>(offset), static_cast<off_t>(size_bytes)) != 0) {
      if (errno == EOPNOTSUPP || errno == ENOSYS) return false;
      if (errno != EINTR) fail_io("free space in", path_);
    }
    return true;
  }

  uint64_t skip_hole(uint64_t offset) const override {
    const off_t data = lseek(descriptor_, static_cast<off_t>(offset), SEEK_DATA);
    return data < 0 ? offset : static_cast<uint64_t>(data);
  }

  void set_modified(int64_t time_ns) override {
    const int64_t rest = time_ns % kNanosecondsPerSecond;
    const timespec time{.tv_sec = time_ns / kNanosecondsPerSecond - (rest < 0 ? 1 : 0),
                        .tv_nsec = rest < 0 ? rest + kNanosecondsPerSecond : rest};
    const std::array<timespec, 2> times{timespec{.tv_sec = 0, .tv_nsec = UTIME_OMIT}, time};
    futimens(descriptor_, times.data());  // Some file systems keep no such times.
  }

  void copy_permissions_of(const fs::path& other) override {
    struct stat model{};
    if (stat(other.c_str(), &model) != 0) fail_io("examine", other);
    // Only root may give a file away. If even the group cannot be kept, it gets no rights.
    const bool same_group = fchown(descriptor_, model.st_uid, model.st_gid) == 0 ||
                            fchown(descriptor_, static_cast<uid_t>(-1), model.st_gid) == 0;
    fchmod(descriptor_, model.st_mode & (same_group ? 0777 : 0707));
  }

  // sync_file_range would need no thread, but it leaves the data in the disk's own cache, and
  // emptying that took a quarter of the time of a large pack.
  void start_sync() override try {
    const std::scoped_lock lock(syncer_mutex_);
    if (!syncer_.joinable())
      syncer_ = std::jthread(std::bind_front(&LocalFile::keep_syncing, this));
    sync_wanted_ = true;
    syncer_wakes_.notify_one();
  } catch (const std::system_error&) {
    return;  // With no thread to spare, `sync` does all the work.
  }

  void sync() override {
    syncer_ = {};
    if (const int error = sync_error_.exchange(0)) fail_io("write", path_, error);
    if (fdatasync(descriptor_) != 0) fail_io("write", path_);
  }

  bool lock(bool wait) override {
    // On SMB a second lock would wait for the first.
    const int error = is_locked_ ? 0 : lock_exclusively(descriptor_, wait);
    is_locked_ = error == 0;
    if (is_locked_ || (error == EWOULDBLOCK && !wait)) return is_locked_;
    if (error == EINTR) fail(ErrorKind::kInterrupted, "interrupted");
    if (error == EBADF) {
      fail(ErrorKind::kIo, "cannot lock {}: its file system locks only files that may be written",
           path_.string());
    }
    if (error == ENOLCK || error == ENOSYS || error == EOPNOTSUPP) {
      fail(ErrorKind::kIo,
           "cannot lock {}: its file system gives no locks, which keep writers apart; mount it "
           "with locks, or write to another",
           path_.string());
    }
    fail_io("lock", path_, error);
  }

  bool publish(bool replace) override {
    if (temporary_.empty()) {
      if (link_as(path_)) return true;
      if (!replace) return false;
      // A link cannot replace a file, so the name is taken in two steps. The second name depends on
      // the first alone, so what a kill leaves between the steps goes at the next attempt.
      const fs::path step =
          folder_of(path_) /
          fmt::format(".kvtrie-{:016x}", checksum_of(bytes_of(path_.filename().native())));
      unlink(step.c_str());
      if (!link_as(step)) fail_io("create", step, EEXIST);
      temporary_ = step;
    }
    if (replace ? rename(temporary_.c_str(), path_.c_str()) != 0 : !rename_if_free()) {
      if (errno != EEXIST || replace) fail_io("create", path_);
      return false;
    }
    temporary_.clear();
    return true;
  }

 private:
  void keep_syncing(const std::stop_token& stop) {
    std::unique_lock lock(syncer_mutex_);
    while (syncer_wakes_.wait(lock, stop, [&] { return sync_wanted_; }) && !stop.stop_requested()) {
      sync_wanted_ = false;
      lock.unlock();
      if (fdatasync(descriptor_) != 0) sync_error_ = errno;
      lock.lock();
    }
  }

  bool link_as(const fs::path& name) const {
    const std::string self = fmt::format("/proc/self/fd/{}", descriptor_);
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) return true;
    if (errno != EEXIST) fail_io("create", path_);
    return false;
  }

  bool rename_if_free() const {
    if (renameat2(AT_FDCWD, temporary_.c_str(), AT_FDCWD, path_.c_str(), RENAME_NOREPLACE) == 0) {
      return true;
    }
    // NFS has no such rename, but it has links.
    return errno == EINVAL && link(temporary_.c_str(), path_.c_str()) == 0 &&
           unlink(temporary_.c_str()) == 0;
  }

  int descriptor_;
  fs::path path_;
  fs::path temporary_;  // The name that the file has until it is published, if it has one.
  bool is_locked_ = false;
  std::mutex syncer_mutex_;
  std::condition_variable_any syncer_wakes_;
  bool sync_wanted_ = false;
  std::atomic<int> sync_error_ = 0;
  std::jthread syncer_;
};

class LocalFileSystem final : public FileSystem {
 public:
  std::unique_ptr<File> open(const fs::path& path, Access access) override {
    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    const int flags = (access == Access::kWrite ? O_RDWR : O_RDONLY) | O_CLOEXEC | O_NONBLOCK;
    const int descriptor = ::open(path.c_str(), flags);
    if (descriptor < 0) fail_io("open", path);
    auto file = std::make_unique<LocalFile>(descriptor, path);
    const mode_t mode = file->info().st_mode;
    if (S_ISDIR(mode)) fail_io("open", path, EISDIR);
    if (!S_ISREG(mode))
      fail(ErrorKind::kIo, "cannot open {}: it is not a regular file", path.string());
    return file;
  }

  std::unique_ptr<File> create(const fs::path& path) override {
    if (::access("/proc/self/fd", X_OK) == 0) {
      const int descriptor =
          ::open(folder_of(path).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, kPrivate);
      if (descriptor >= 0) return std::make_unique<LocalFile>(descriptor, path);
    }
    sweep_temporary_files(folder_of(path));
    TemporaryFile file = create_temporary_file(folder_of(path));
    if (!file.descriptor) fail_io("create", path, file.error);
    return std::make_unique<LocalFile>(std::move(file), path);
  }

  std::optional<FileStatus> status(const fs::path& path) override {
    struct stat info{};
    if (stat(path.c_str(), &info) == 0) return status_from(info);
    if (errno != ENOENT && errno != ENOTDIR) fail_io("examine", path);
    return std::nullopt;
  }

  void remove(const fs::path& path) override {
    if (unlink(path.c_str()) != 0) fail_io("remove", path);
  }

  void rename(const fs::path& from, const fs::path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_io("create", to);
  }

  void sync_name(const fs::path& path) override {
    const int descriptor = ::open(folder_of(path).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    // A folder that may be written but not listed cannot be synced.
    if (descriptor < 0 && errno == EACCES) return;
    if (descriptor < 0) fail_io("open", folder_of(path));
    const LocalFile folder(descriptor, folder_of(path));
    if (fsync(descriptor) != 0 && errno != EINVAL) fail_io("write", folder.path());
  }

  uint64_t free_bytes_beside(const fs::path& path) override {
    // What a killed compaction left must not be the reason that the next one has no room.
    sweep_temporary_files(folder_of(path));
    struct statvfs info{};
    if (statvfs(folder_of(path).c_str(), &info) != 0) fail_io("examine", folder_of(path));
    return uint64_t{info.f_bavail} * info.f_frsize;
  }
};

}  // namespace

std::unique_ptr<File> adopt_file(Descriptor descriptor, const std::filesystem::path& name) {
  return std::make_unique<LocalFile>(descriptor.release(), name);
}

std::filesystem::path scratch_path() {
  const char* const folder = std::getenv("TMPDIR");
  return std::filesystem::path(folder != nullptr && *folder != '\0' ? folder : "/var/tmp") /
         "kvtrie-output";
}

FileSystem& local_file_system() {
  static LocalFileSystem system;
  return system;
}

}  // namespace kvtrie
