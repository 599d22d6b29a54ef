#include "format/os/posix/temporary_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include "codec/error.h"
#include "format/hash/digest.h"
#include "format/os/internal.h"
#include "format/os/posix/file_lock.h"
#include "format/os/posix/system_calls.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// mkostemp replaces these.
constexpr std::string_view kRandomPart = "XXXXXX";
// An attempt fails only if another process sweeps in the instant before the new file is locked.
constexpr int kMaxAttempts = 8;

const std::string& name_prefix() {
  static const std::string kPrefix = [] {
    utsname system{};
    uname(&system);
    const std::string machine = machine_id() + system.nodename;
    return fmt::format(".kvtrie-{:016x}-", checksum_of(bytes_of(machine)));
  }();
  return kPrefix;
}

// Returns whether `name` is that of the open regular file.
bool is_named(const Descriptor& file, const fs::path& name) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.get(), &opened) == 0 && lstat(name.c_str(), &named) == 0 &&
         S_ISREG(named.st_mode) && opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

TemporaryFile create_temporary_file(const fs::path& folder) {
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    std::string name = folder / (name_prefix() + std::string(kRandomPart));
    Descriptor file(mkostemp(name.data(), O_CLOEXEC));
    if (!file) return {.error = errno};
    // If locks do not work here, no sweep can get this one either.
    const int error = lock_exclusively(file.get(), false);
    if (error != EWOULDBLOCK && access(name.c_str(), F_OK) == 0)
      return {.descriptor = std::move(file), .name = name, .is_locked = error == 0};
    unlink(name.c_str());
  }
  return {.error = EBUSY};
}

void sweep_temporary_files(const fs::path& folder) {
  if (!is_first_visit(folder)) return;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(name_prefix()) ||
        name.size() != name_prefix().size() + kRandomPart.size())
      continue;
    // NFS locks only a file that is open for writing.
    const Descriptor file(
        open(entry->path().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    if (file && lock_exclusively(file.get(), false) == 0 && is_named(file, entry->path()))
      unlink(entry->path().c_str());
  }
}

}  // namespace kvtrie
