// FileSystem on Windows.

#include "format/os/windows/handle.h"

// These need windows.h before them.
#include <aclapi.h>
#include <winioctl.h>

#include <algorithm>
#include <cstdlib>

#include "codec/error.h"
#include "format/os/background_sync.h"
#include "format/os/internal.h"
#include "format/os/windows/naming.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// Windows counts time in ticks of 100 ns, from the year 1601.
constexpr int64_t kNanosecondsPerTick = 100;
constexpr int64_t kTicksBefore1970 = 116'444'736'000'000'000;
// A call takes a size of 32 bits, and network shares refuse far less.
constexpr size_t kMostBytesAtOnce = size_t{16} << 20;
// Spec, "Committing". Locks are mandatory here, and no file reaches this byte.
constexpr uint64_t kLockByte = uint64_t{1} << 62;
// A writer that waits for the lock looks this often, so that Ctrl-C can end the wait.
constexpr DWORD kLockIntervalMs = 5;

LARGE_INTEGER large(uint64_t value) { return {.QuadPart = static_cast<LONGLONG>(value)}; }

FileStatus status_of(HANDLE file, const fs::path& path) {
  BY_HANDLE_FILE_INFORMATION info{};
  FILE_BASIC_INFO times{};
  if (GetFileInformationByHandle(file, &info) == FALSE ||
      GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times) == FALSE)
    fail_io("examine", path);
  const auto joined = [](DWORD high, DWORD low) { return uint64_t{high} << 32 | low; };
  // Wraps instead of overflowing for a date beyond the year 2262.
  const auto nanoseconds = [](LARGE_INTEGER time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.QuadPart - kTicksBefore1970) *
                                kNanosecondsPerTick);
  };
  return {.device = info.dwVolumeSerialNumber,
          .inode = joined(info.nFileIndexHigh, info.nFileIndexLow),
          .size_bytes = joined(info.nFileSizeHigh, info.nFileSizeLow),
          .modified_ns = nanoseconds(times.LastWriteTime),
          // FAT keeps no time of change.
          .changed_ns =
              nanoseconds(times.ChangeTime.QuadPart != 0 ? times.ChangeTime : times.LastWriteTime)};
}

class LocalFile final : public File {
 public:
  LocalFile(Handle handle, fs::path path, fs::path temporary = {})
      : handle_(std::move(handle)), path_(std::move(path)), temporary_(std::move(temporary)) {
    BY_HANDLE_FILE_INFORMATION info{};
    if (GetFileInformationByHandle(handle_.get(), &info) != FALSE)
      volume_ = info.dwVolumeSerialNumber;
  }
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;
  ~LocalFile() override {
    if (!temporary_.empty()) DeleteFileW(temporary_.c_str());
    // The system may take its time to release the lock of a closed file.
    if (!is_locked_) return;
    OVERLAPPED place = place_at(kLockByte);
    UnlockFileEx(handle_.get(), 0, 1, 0, &place);
  }

  const fs::path& path() const override { return path_; }
  int descriptor() const override { return number_of(handle_.get()); }

  // Wine finds a file's volume by the name that it was opened with, which may be gone by now.
  FileStatus status() const override {
    FileStatus result = status_of(handle_.get(), path_);
    result.device = volume_;
    return result;
  }

  void read(uint64_t offset, ByteSpan bytes) const override {
    while (!bytes.empty()) {
      const Outcome outcome = perform(offset, [&](OVERLAPPED* place) {
        return ReadFile(handle_.get(), bytes.data(), piece_of(bytes), nullptr, place);
      });
      if (outcome.error != 0 && outcome.error != ERROR_HANDLE_EOF)
        fail_io("read", path_, outcome.error);
      if (outcome.done == 0) fail_as_changed(path_);
      offset += outcome.done;
      bytes = bytes.subspan(outcome.done);
    }
  }

  void write(uint64_t offset, ByteView bytes) override {
    while (!bytes.empty()) {
      const Outcome outcome = perform(offset, [&](OVERLAPPED* place) {
        return WriteFile(handle_.get(), bytes.data(), piece_of(bytes), nullptr, place);
      });
      if (outcome.done == 0)
        fail_io("write", path_, outcome.error != 0 ? outcome.error : ERROR_DISK_FULL);
      offset += outcome.done;
      bytes = bytes.subspan(outcome.done);
    }
  }

  // Setting the size claims the space too.
  void allocate(uint64_t size_bytes) override { truncate(size_bytes); }

  void truncate(uint64_t size_bytes) override {
    FILE_END_OF_FILE_INFO end{.EndOfFile = large(size_bytes)};
    if (SetFileInformationByHandle(handle_.get(), FileEndOfFileInfo, &end, sizeof end) == FALSE)
      fail_io("resize", path_);
  }

  bool punch_hole(uint64_t offset, uint64_t size_bytes) override {
    FILE_SET_SPARSE_BUFFER sparse{.SetSparse = TRUE};
    FILE_ZERO_DATA_INFORMATION range{.FileOffset = large(offset),
                                     .BeyondFinalZero = large(offset + size_bytes)};
    DWORD error = control(FSCTL_SET_SPARSE, sparse).error;
    if (error == 0) error = control(FSCTL_SET_ZERO_DATA, range).error;
    if (error != 0 && !is_unsupported(error)) fail_io("free space in", path_, error);
    return error == 0;
  }

  uint64_t skip_hole(uint64_t offset) const override {
    FILE_ALLOCATED_RANGE_BUFFER rest{.FileOffset = large(offset),
                                     .Length = large(INT64_MAX - offset)};
    FILE_ALLOCATED_RANGE_BUFFER first{};
    control(FSCTL_QUERY_ALLOCATED_RANGES, rest, &first, sizeof first);
    return std::max(offset, static_cast<uint64_t>(first.FileOffset.QuadPart));
  }

  void set_modified(int64_t time_ns) override {
    FILE_BASIC_INFO times{
        .LastWriteTime = {.QuadPart = time_ns / kNanosecondsPerTick + kTicksBefore1970}};
    // Some file systems keep no such times.
    SetFileInformationByHandle(handle_.get(), FileBasicInfo, &times, sizeof times);
  }

  void copy_permissions_of(const fs::path& other) override {
    ACL* list = nullptr;
    void* rights = nullptr;
    // FAT has no rights to copy.
    if (GetNamedSecurityInfoW(other.c_str(), SE_FILE_OBJECT, DACL_SECURITY_INFORMATION, nullptr,
                              nullptr, &list, nullptr, &rights) != ERROR_SUCCESS)
      return;
    SECURITY_DESCRIPTOR_CONTROL traits = 0;
    DWORD revision = 0;
    GetSecurityDescriptorControl(rights, &traits, &revision);
    const DWORD inheritance = (traits & SE_DACL_PROTECTED) != 0
                                  ? PROTECTED_DACL_SECURITY_INFORMATION
                                  : UNPROTECTED_DACL_SECURITY_INFORMATION;
    std::wstring name = (temporary_.empty() ? path_ : temporary_).native();
    SetNamedSecurityInfoW(name.data(), SE_FILE_OBJECT, DACL_SECURITY_INFORMATION | inheritance,
                          nullptr, nullptr, list, nullptr);
    LocalFree(rights);
  }

  void start_sync() override { syncer_.request(); }

  void sync() override {
    if (const int error = syncer_.finish()) fail_io("write", path_, static_cast<DWORD>(error));
  }

  bool lock(bool wait) override {
    while (!is_locked_) {
      const DWORD error =
          perform(kLockByte, [&](OVERLAPPED* place) {
            return LockFileEx(handle_.get(), LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0,
                              1, 0, place);
          }).error;
      is_locked_ = error == 0;
      if (is_unsupported(error)) fail_for_want_of_locks(path_);
      if (!is_locked_ && error != ERROR_LOCK_VIOLATION) fail_io("lock", path_, error);
      if (is_locked_ || !wait) break;
      if (is_interrupted()) fail(ErrorKind::kInterrupted, "interrupted");
      Sleep(kLockIntervalMs);
    }
    return is_locked_;
  }

  bool publish(bool replace) override {
    const DWORD error = (replace ? replace_file : rename_if_free)(temporary_, path_);
    if (error == ERROR_ALREADY_EXISTS && !replace) return false;
    if (error != 0) fail_io("create", path_, error);
    temporary_.clear();
    return true;
  }

 private:
  struct Outcome {
    DWORD error = 0;
    DWORD done = 0;
  };

  static DWORD piece_of(ByteView bytes) {
    return static_cast<DWORD>(std::min(bytes.size(), kMostBytesAtOnce));
  }

  static OVERLAPPED place_at(uint64_t offset) {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset);
    place.OffsetHigh = static_cast<DWORD>(offset >> 32);
    return place;
  }

  // Starts a call and waits for its end. Windows lets several threads use one file at once only by
  // calls of this kind.
  template <class Call>
  Outcome perform(uint64_t offset, const Call& call) const {
    const Handle event(CreateEventW(nullptr, TRUE, FALSE, nullptr));
    if (!event) return {.error = GetLastError()};
    OVERLAPPED place = place_at(offset);
    place.hEvent = event.get();
    Outcome outcome{.error = error_of(call(&place))};
    if (outcome.error == 0 || outcome.error == ERROR_IO_PENDING) {
      const BOOL wait = outcome.error == ERROR_IO_PENDING ? TRUE : FALSE;
      outcome.error = error_of(GetOverlappedResult(handle_.get(), &place, &outcome.done, wait));
    }
    return outcome;
  }

  template <class Request>
  Outcome control(DWORD code, Request& request, void* answer = nullptr, DWORD size = 0) const {
    return perform(0, [&](OVERLAPPED* place) {
      return DeviceIoControl(handle_.get(), code, &request, sizeof request, answer, size, nullptr,
                             place);
    });
  }

  Handle handle_;
  fs::path path_;
  fs::path temporary_;  // The name that the file has until it is published.
  uint64_t volume_ = 0;
  bool is_locked_ = false;
  BackgroundSync syncer_{
      [this] { return static_cast<int>(error_of(FlushFileBuffers(handle_.get()))); }};
};

class LocalFileSystem final : public FileSystem {
 public:
  std::unique_ptr<File> open(const fs::path& path, Access access) override {
    const DWORD rights = GENERIC_READ | (access == Access::kWrite ? GENERIC_WRITE : 0);
    Handle file;
    const DWORD error = open_by_name(path, rights, FILE_FLAG_OVERLAPPED, file);
    if (std::error_code ignored; fs::is_directory(path, ignored))
      fail_on_file("open", path, "Is a directory", false);
    if (!file) fail_io("open", path, error);
    if (GetFileType(file.get()) != FILE_TYPE_DISK)
      fail_on_file("open", path, "it is not a regular file", false);
    return adopt_file(std::move(file), path);
  }

  std::unique_ptr<File> create(const fs::path& path) override {
    sweep_temporary_files(folder_of(path));
    fs::path name;
    Handle file = create_temporary_file(path, name);
    return std::make_unique<LocalFile>(std::move(file), path, name);
  }

  std::optional<FileStatus> status(const fs::path& path) override {
    // A share may answer a request for attributes alone from a cache that is seconds old.
    Handle file;
    DWORD error = open_by_name(path, FILE_READ_ATTRIBUTES | FILE_READ_DATA, 0, file);
    if (!file && !is_missing(error)) error = open_by_name(path, FILE_READ_ATTRIBUTES, 0, file);
    if (file)
      return GetFileType(file.get()) == FILE_TYPE_DISK ? status_of(file.get(), path) : FileStatus();
    if (!is_missing(error) && error != ERROR_INVALID_NAME) fail_io("examine", path, error);
    return std::nullopt;
  }

  void remove(const fs::path& path) override {
    if (const DWORD error = remove_file(path)) fail_io("remove", path, error);
  }

  void rename(const fs::path& from, const fs::path& to) override {
    if (const DWORD error = replace_file(from, to)) fail_io("create", to, error);
  }

  // A folder that this user may not write to, or on a share, cannot be synced.
  void sync_name(const fs::path& path) override {
    const Handle folder = open_existing(folder_of(path), GENERIC_WRITE);
    const DWORD error = folder ? error_of(FlushFileBuffers(folder.get())) : 0;
    if (error != 0 && error != ERROR_ACCESS_DENIED && !is_unsupported(error))
      fail_io("write", folder_of(path), error);
  }

  uint64_t free_bytes_beside(const fs::path& path) override {
    // What a killed compaction left must not be the reason that the next one has no room.
    sweep_temporary_files(folder_of(path));
    ULARGE_INTEGER available{};
    // The name of a share must end with a separator.
    if (GetDiskFreeSpaceExW((folder_of(path) / "").c_str(), &available, nullptr, nullptr) == FALSE)
      fail_io("examine", folder_of(path));
    return available.QuadPart;
  }
};

}  // namespace

std::unique_ptr<File> adopt_file(Handle handle, const fs::path& name) {
  return std::make_unique<LocalFile>(std::move(handle), name);
}

std::unique_ptr<File> create_memory_file(uint64_t /*size_bytes*/) { return nullptr; }

fs::path scratch_path() {
  const char* const folder = std::getenv("TMPDIR");
  return (folder != nullptr && *folder != '\0' ? folder : fs::temp_directory_path()) /
         "kvtrie-output";
}

FileSystem& local_file_system() {
  static LocalFileSystem system;
  return system;
}

}  // namespace kvtrie
