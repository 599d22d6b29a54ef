#include "format/os/posix/file_lock.h"

#include <sys/file.h>
#include <sys/mount.h>

#include <string_view>

#include "format/os/posix/descriptor.h"

namespace kvtrie {

bool has_mandatory_locks(int descriptor) {
  struct statfs system{};
  return fstatfs(descriptor, &system) == 0 && std::string_view(system.f_fstypename) == "smbfs";
}

// On SMB, macOS has only locks of the whole file, so there a writer also stops readers.
int lock_exclusively(int descriptor, bool wait) {
  return error_of(flock(descriptor, LOCK_EX | (wait ? 0 : LOCK_NB)));
}

}  // namespace kvtrie
