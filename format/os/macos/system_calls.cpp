#include "format/os/posix/system_calls.h"

#include <fcntl.h>
#include <mach-o/dyld.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/syslimits.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <vector>

#include "format/os/file.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

int write_zeros(int descriptor, uint64_t offset, uint64_t end) {
  const std::vector<char> zeros(end - offset);
  const ssize_t done = pwrite(descriptor, zeros.data(), zeros.size(), static_cast<off_t>(offset));
  if (done == std::ssize(zeros)) return 0;
  return done < 0 ? errno : EIO;
}

}  // namespace

Descriptor create_nameless_file(const fs::path& /*folder*/) { return Descriptor(); }

int link_nameless_file(int /*descriptor*/, const fs::path& /*name*/) { return ENOTSUP; }

// Shared memory cannot be read and written as a file here, so the system's cache stands in for it.
Descriptor create_memory_descriptor() {
  std::string name = scratch_path().string() + "-XXXXXX";
  Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  if (file) unlink(name.c_str());
  return file;
}

int rename_exclusively(const fs::path& from, const fs::path& to) {
  return error_of(renamex_np(from.c_str(), to.c_str(), RENAME_EXCL));
}

// fsync leaves the data in the disk's own cache. It is the best that some network mounts have.
int sync_data(int descriptor) {
  const int error = error_of(fcntl(descriptor, F_FULLFSYNC));
  const bool is_unsupported = error == ENOTSUP || error == ENOTTY || error == EINVAL;
  return is_unsupported ? error_of(fsync(descriptor)) : error;
}

int claim_space(int descriptor, uint64_t size_bytes) {
  struct stat info{};
  if (fstat(descriptor, &info) != 0) return errno;
  fstore_t wanted{.fst_flags = F_ALLOCATEALL,
                  .fst_posmode = F_PEOFPOSMODE,
                  .fst_length = static_cast<off_t>(size_bytes) - info.st_size};
  return wanted.fst_length > 0 ? error_of(fcntl(descriptor, F_PREALLOCATE, &wanted)) : 0;
}

// Only whole blocks can become a hole, so the bytes at its edges are overwritten.
int free_space(int descriptor, uint64_t offset, uint64_t size_bytes) {
  struct statfs system{};
  struct stat info{};
  if (fstatfs(descriptor, &system) != 0 || fstat(descriptor, &info) != 0) return errno;
  if (std::string_view(system.f_fstypename) != "apfs") return EOPNOTSUPP;
  const uint64_t block = system.f_bsize;
  const uint64_t end = std::min(offset + size_bytes, static_cast<uint64_t>(info.st_size));
  if (end <= offset) return 0;
  const uint64_t first = std::min(end, (offset + block - 1) / block * block);
  const uint64_t last = std::max(first, end / block * block);
  fpunchhole_t hole{.fp_offset = static_cast<off_t>(first),
                    .fp_length = static_cast<off_t>(last - first)};
  if (first < last && fcntl(descriptor, F_PUNCHHOLE, &hole) != 0) return errno;
  if (const int error = write_zeros(descriptor, offset, first)) return error;
  return write_zeros(descriptor, last, end);
}

timespec modification_time(const struct stat& info) { return info.st_mtimespec; }

timespec change_time(const struct stat& info) { return info.st_ctimespec; }

// sendfile takes only sockets here.
ssize_t send_file(int /*stream*/, int /*file*/, uint64_t /*offset*/, size_t /*size_bytes*/) {
  errno = ENOTSUP;
  return -1;
}

void widen_pipe(int /*stream*/) {}

Descriptor create_socket() {
  Descriptor created(socket(AF_INET, SOCK_STREAM, 0));
  if (created) fcntl(created.get(), F_SETFD, FD_CLOEXEC);
  return created;
}

std::string machine_id() {
  std::array<unsigned char, sizeof(uuid_t)> id{};
  const timespec patience{.tv_sec = 1, .tv_nsec = 0};
  return gethostuuid(id.data(), &patience) == 0 ? std::string(id.begin(), id.end()) : "";
}

fs::path own_program() {
  std::array<char, PATH_MAX> path{};
  uint32_t size = path.size();
  return _NSGetExecutablePath(path.data(), &size) == 0 ? path.data() : "";
}

// This is the reading end of a pipe that nobody writes to, and that only this process's end closes.
int64_t parent_watch() {
  static const int kReader = [] {
    std::array<int, 2> ends{-1, -1};
    if (pipe(ends.data()) != 0) return -1;
    for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
    return ends[0];
  }();
  return kReader;
}

// macOS has no signal for a parent's end. So a shell joins the child's process group, waits for the
// pipe to close, and then kills the group.
bool end_with_parent(int64_t watch) {
  const pid_t guard = watch >= 0 ? fork() : -1;
  if (guard != 0) return guard > 0;
  dup2(static_cast<int>(watch), STDIN_FILENO);
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  execl("/bin/sh", "sh", "-c", "read -r line; kill -s KILL 0", nullptr);
  _exit(1);
}

}  // namespace kvtrie
