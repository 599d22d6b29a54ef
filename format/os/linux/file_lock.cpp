#include "format/os/posix/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/vfs.h>

#include <cerrno>
#include <cstdint>

namespace kvtrie {
namespace {

// These are CIFS_SUPER_MAGIC and SMB2_SUPER_MAGIC, which older kernel headers lack.
constexpr uint32_t kCifsMagic = 0xFF534D42;
constexpr uint32_t kSmb2Magic = 0xFE534D42;
// Spec, "Committing". No file reaches this byte, but a lock of the whole file covers it.
constexpr off_t kLockByte = off_t{1} << 62;

// SMB reports a lock that another holds as EACCES.
int lock_error_of(int result) { return result == 0 ? 0 : errno == EACCES ? EWOULDBLOCK : errno; }

int lock_byte(int descriptor, bool wait) {
  struct flock range{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = kLockByte, .l_len = 1};
  return lock_error_of(fcntl(descriptor, wait ? F_OFD_SETLKW : F_OFD_SETLK, &range));
}

}  // namespace

bool has_mandatory_locks(int descriptor) {
  struct statfs system{};
  if (fstatfs(descriptor, &system) != 0) return false;
  const auto type = static_cast<uint32_t>(system.f_type);
  return type == kCifsMagic || type == kSmb2Magic;
}

// Since Linux 5.5, flock on SMB is a mandatory lock of all the file's bytes, which would stop
// readers. A lock of one byte beyond the end stops none, and still excludes a writer that uses
// flock. But on an older kernel, or with the mount option nobrl, flock is local and advisory, and
// the two kinds do not exclude each other. Asking for both tells the cases apart, as SMB refuses
// overlapping locks even to their own holder.
int lock_exclusively(int descriptor, bool wait) {
  if (const int error = lock_error_of(flock(descriptor, LOCK_EX | (wait ? 0 : LOCK_NB))))
    return error;
  if (!has_mandatory_locks(descriptor) || lock_byte(descriptor, false) != EWOULDBLOCK) return 0;
  flock(descriptor, LOCK_UN);
  return lock_byte(descriptor, wait);
}

}  // namespace kvtrie
