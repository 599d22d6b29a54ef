// FileSystem on Linux and macOS.

#include "format/os/posix/local_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <thread>

#include "codec/error.h"
#include "format/hash/digest.h"
#include "format/os/background_sync.h"
#include "format/os/file_names.h"
#include "format/os/internal.h"
#include "format/os/posix/file_lock.h"
#include "format/os/posix/system_calls.h"
#include "format/os/posix/temporary_file.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kNanosecondsPerSecond = 1'000'000'000;
// macOS refuses to read or write 2 GiB at once.
constexpr size_t kMostBytesAtOnce = size_t{1} << 30;
// On SMB a writer locks the whole file for a few round trips (file_lock.cpp), and a reader waits
// that out. A lock that outlasts these two seconds is one that will be held for long.
constexpr int kMaxLockedReads = 100;
constexpr std::chrono::milliseconds kLockedReadDelay{20};

[[noreturn]] void fail_io(std::string_view action, const fs::path& path, int error = errno) {
  fail_on_file(action, path, std::generic_category().message(error),
               error == ENOSPC || error == EDQUOT);
}

// macOS has two numbers for this, where Linux has one.
bool is_unsupported(int error) {
  const std::array numbers{ENOSYS, ENOTSUP, EOPNOTSUPP};
  return std::ranges::find(numbers, error) != numbers.end();
}

FileStatus status_from(const struct stat& info) {
  // Wraps instead of overflowing for a date beyond the year 2262.
  const auto nanoseconds = [](timespec time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * kNanosecondsPerSecond +
                                static_cast<uint64_t>(time.tv_nsec));
  };
  return {.device = static_cast<uint64_t>(info.st_dev),
          .inode = info.st_ino,
          .size_bytes = static_cast<uint64_t>(info.st_size),
          .modified_ns = nanoseconds(modification_time(info)),
          .changed_ns = nanoseconds(change_time(info))};
}

class LocalFile final : public File {
 public:
  LocalFile(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}
  LocalFile(TemporaryFile file, fs::path path)
      : descriptor_(std::move(file.descriptor)),
        path_(std::move(path)),
        temporary_(std::move(file.name)),
        is_locked_(file.is_locked) {}
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;
  ~LocalFile() override {
    if (!temporary_.empty()) unlink(temporary_.c_str());
  }

  const fs::path& path() const override { return path_; }

  struct stat info() const {
    struct stat result{};
    if (fstat(descriptor_.get(), &result) != 0) fail_io("examine", path_);
    return result;
  }

  FileStatus status() const override { return status_from(info()); }

  void read(uint64_t offset, ByteSpan bytes) const override {
    for (int locked_reads = 0; !bytes.empty();) {
      const ssize_t done =
          pread(descriptor_.get(), bytes.data(), std::min(bytes.size(), kMostBytesAtOnce),
                static_cast<off_t>(offset));
      if (done < 0 && errno == EINTR) continue;
      if (done < 0 && errno == EACCES && has_mandatory_locks(descriptor_.get())) {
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
      if (done == 0) fail_as_changed(path_);
      offset += static_cast<uint64_t>(done);
      bytes = bytes.subspan(static_cast<size_t>(done));
    }
  }

  void write(uint64_t offset, ByteView bytes) override {
    while (!bytes.empty()) {
      const ssize_t done =
          pwrite(descriptor_.get(), bytes.data(), std::min(bytes.size(), kMostBytesAtOnce),
                 static_cast<off_t>(offset));
      if (done < 0 && errno == EINTR) continue;
      if (done <= 0) fail_io("write", path_, done == 0 ? ENOSPC : errno);
      offset += static_cast<uint64_t>(done);
      bytes = bytes.subspan(static_cast<size_t>(done));
    }
  }

  int descriptor() const override { return descriptor_.get(); }

  void allocate(uint64_t size_bytes) override {
    const int error = size_bytes != 0 ? claim_space(descriptor_.get(), size_bytes) : 0;
    if (error == ENOSPC || error == EDQUOT) fail_io("write", path_, error);
    truncate(size_bytes);
  }

  void truncate(uint64_t size_bytes) override {
    if (ftruncate(descriptor_.get(), static_cast<off_t>(size_bytes)) != 0) fail_io("resize", path_);
  }

  bool punch_hole(uint64_t offset, uint64_t size_bytes) override {
    while (const int error = free_space(descriptor_.get(), offset, size_bytes)) {
      if (is_unsupported(error)) return false;
      if (error != EINTR) fail_io("free space in", path_, error);
    }
    return true;
  }

  uint64_t skip_hole(uint64_t offset) const override {
    const off_t data = lseek(descriptor_.get(), static_cast<off_t>(offset), SEEK_DATA);
    return data < 0 ? offset : static_cast<uint64_t>(data);
  }

  void set_modified(int64_t time_ns) override {
    const int64_t rest = time_ns % kNanosecondsPerSecond;
    const timespec time{.tv_sec = time_ns / kNanosecondsPerSecond - (rest < 0 ? 1 : 0),
                        .tv_nsec = rest < 0 ? rest + kNanosecondsPerSecond : rest};
    const std::array<timespec, 2> times{timespec{.tv_sec = 0, .tv_nsec = UTIME_OMIT}, time};
    futimens(descriptor_.get(), times.data());  // Some file systems keep no such times.
  }

  void copy_permissions_of(const fs::path& other) override {
    struct stat model{};
    if (stat(other.c_str(), &model) != 0) fail_io("examine", other);
    // Only root may give a file away. If even the group cannot be kept, it gets no rights.
    const bool same_group = fchown(descriptor_.get(), model.st_uid, model.st_gid) == 0 ||
                            fchown(descriptor_.get(), static_cast<uid_t>(-1), model.st_gid) == 0;
    fchmod(descriptor_.get(), model.st_mode & (same_group ? 0777 : 0707));
  }

  void start_sync() override { syncer_.request(); }

  void sync() override {
    if (const int error = syncer_.finish()) fail_io("write", path_, error);
  }

  bool lock(bool wait) override {
    // On SMB a second lock would wait for the first.
    const int error = is_locked_ ? 0 : lock_exclusively(descriptor_.get(), wait);
    is_locked_ = error == 0;
    if (is_locked_ || (error == EWOULDBLOCK && !wait)) return is_locked_;
    if (error == EINTR) fail(ErrorKind::kInterrupted, "interrupted");
    if (error == EBADF) {
      fail(ErrorKind::kIo, "cannot lock {}: its file system locks only files that may be written",
           path_.string());
    }
    if (error == ENOLCK || is_unsupported(error)) fail_for_want_of_locks(path_);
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
    const int error =
        replace ? error_of(rename(temporary_.c_str(), path_.c_str())) : rename_if_free();
    if (error == EEXIST && !replace) return false;
    if (error != 0) fail_io("create", path_, error);
    temporary_.clear();
    return true;
  }

 private:
  bool link_as(const fs::path& name) const {
    const int error = link_nameless_file(descriptor_.get(), name);
    if (error != 0 && error != EEXIST) fail_io("create", path_, error);
    return error == 0;
  }

  int rename_if_free() const {
    int error = rename_exclusively(temporary_, path_);
    if (error != EINVAL && !is_unsupported(error)) return error;
    // NFS has no such rename, but it has links.
    error = error_of(link(temporary_.c_str(), path_.c_str()));
    if (error == 0) return error_of(unlink(temporary_.c_str()));
    if (error != EPERM && !is_unsupported(error)) return error;
    // exFAT on macOS has neither, so there the folder's lock keeps creators apart.
    const Descriptor folder(open(folder_of(path_).c_str(), O_RDONLY | O_CLOEXEC));
    if (const int unlocked = lock_exclusively(folder.get(), true)) return unlocked;
    if (access(path_.c_str(), F_OK) == 0) return EEXIST;
    return error_of(rename(temporary_.c_str(), path_.c_str()));
  }

  Descriptor descriptor_;
  fs::path path_;
  fs::path temporary_;  // The name that the file has until it is published, if it has one.
  bool is_locked_ = false;
  BackgroundSync syncer_{[this] { return sync_data(descriptor_.get()); }};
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
    if (Descriptor file = create_nameless_file(folder_of(path)))
      return std::make_unique<LocalFile>(file.release(), path);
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
    if (fsync(descriptor) != 0 && errno != EINVAL && !is_unsupported(errno))
      fail_io("write", folder.path());
  }

  uint64_t free_bytes_beside(const fs::path& path) override {
    // What a killed compaction left must not be the reason that the next one has no room.
    sweep_temporary_files(folder_of(path));
    std::error_code error;
    const fs::space_info space = fs::space(folder_of(path), error);
    if (error) fail_io("examine", folder_of(path), error.value());
    return space.available;
  }
};

}  // namespace

std::unique_ptr<File> adopt_file(Descriptor descriptor, const std::filesystem::path& name) {
  return std::make_unique<LocalFile>(descriptor.release(), name);
}

std::unique_ptr<File> create_memory_file(uint64_t size_bytes) {
  Descriptor file = create_memory_descriptor();
  if (!file || ftruncate(file.get(), static_cast<off_t>(size_bytes)) != 0) return nullptr;
  return adopt_file(std::move(file), "a file in memory");
}

bool is_literal_path(std::string_view /*name*/) { return true; }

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
