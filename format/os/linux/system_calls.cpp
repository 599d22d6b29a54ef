#include "format/os/posix/system_calls.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/vfs.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <fstream>

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kPrivate = 0600;
// This is the largest pipe that Linux gives any user by default (/proc/sys/fs/pipe-max-size). With
// the usual 64 KiB, the writer and the reader wake each other sixteen times as often.
constexpr int kPipeBytes = 1 << 20;

}  // namespace

Descriptor create_nameless_file(const fs::path& folder) {
  // Without /proc, the file could never be given a name.
  if (access("/proc/self/fd", X_OK) != 0) return Descriptor();
  return Descriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, kPrivate));
}

int link_nameless_file(int descriptor, const fs::path& name) {
  const std::string self = "/proc/self/fd/" + std::to_string(descriptor);
  return error_of(linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW));
}

Descriptor create_memory_descriptor() { return Descriptor(memfd_create("kvtrie", MFD_CLOEXEC)); }

int rename_exclusively(const fs::path& from, const fs::path& to) {
  return error_of(renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE));
}

int sync_data(int descriptor) { return error_of(fdatasync(descriptor)); }

int claim_space(int descriptor, uint64_t size_bytes) {
  // In memory nothing can fragment, and allocating first would visit each page twice.
  if (struct statfs system{}; fstatfs(descriptor, &system) == 0 && system.f_type == TMPFS_MAGIC &&
                              size_bytes / static_cast<uint64_t>(system.f_bsize) < system.f_bavail)
    return 0;
  return error_of(fallocate(descriptor, 0, 0, static_cast<off_t>(size_bytes)));
}

int free_space(int descriptor, uint64_t offset, uint64_t size_bytes) {
  return error_of(fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                            static_cast<off_t>(offset), static_cast<off_t>(size_bytes)));
}

timespec modification_time(const struct stat& info) { return info.st_mtim; }

timespec change_time(const struct stat& info) { return info.st_ctim; }

ssize_t send_file(int stream, int file, uint64_t offset, size_t size_bytes) {
  auto at = static_cast<off_t>(offset);
  return sendfile(stream, file, &at, size_bytes);
}

void widen_pipe(int stream) {
  const int size = fcntl(stream, F_GETPIPE_SZ);
  if (size > 0 && size < kPipeBytes) fcntl(stream, F_SETPIPE_SZ, kPipeBytes);
}

Descriptor create_socket() { return Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

std::string machine_id() {
  std::string id;
  std::ifstream("/etc/machine-id") >> id;
  return id;
}

fs::path own_program() { return "/proc/self/exe"; }

int64_t parent_watch() { return getpid(); }

bool end_with_parent(int64_t watch) {
  return prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == watch;
}

}  // namespace kvtrie
