#include "format/os/resources.h"

#include <linux/magic.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kKibibyte = 1024;
// The usual stack has 8 MiB, and each of malloc's arenas reserves 64 MiB.
constexpr size_t kStackBytes = size_t{1} << 20;
constexpr int kMostArenas = 2;
// At this niceness a thread gets about a tenth of a core that another wants too.
constexpr int kBackgroundNiceness = 10;

// Returns the number after the word `key`, or with an empty key the file's first word.
std::optional<uint64_t> number_in(const fs::path& path, const std::string& key = {}) {
  std::ifstream in(path);
  for (std::string word; word != key && in >> word;) {
  }
  uint64_t number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

uint64_t left_of(uint64_t limit, uint64_t used) { return limit - std::min(limit, used); }

// Any control group from the process's own upwards may have a limit.
uint64_t left_in_control_groups() {
  std::ifstream groups("/proc/self/cgroup");
  std::string line;
  while (std::getline(groups, line) && !line.starts_with("0::/")) {
  }
  uint64_t left = UINT64_MAX;
  for (fs::path group = line.starts_with("0::/") ? line.substr(4) : "";;
       group = group.parent_path()) {
    const fs::path folder = "/sys/fs/cgroup" / group;
    if (const std::optional<uint64_t> limit = number_in(folder / "memory.max")) {
      const uint64_t used = left_of(number_in(folder / "memory.current").value_or(0),
                                    number_in(folder / "memory.stat", "inactive_file").value_or(0));
      left = std::min(left, left_of(*limit, used));
    }
    if (!group.has_relative_path()) return left;
  }
}

}  // namespace

uint64_t available_memory() {
  return std::min(kKibibyte * number_in("/proc/meminfo", "MemAvailable:").value_or(0),
                  left_in_control_groups());
}

uint64_t allocatable_memory() {
  uint64_t left = UINT64_MAX;
  for (const auto& [resource, key] : {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      const uint64_t used = kKibibyte * number_in("/proc/self/status", key).value_or(0);
      left = std::min(left, left_of(limit.rlim_cur, used));
    }
  }
  return left;
}

std::optional<fs::path> memory_folder() {
  const char* const folder = "/dev/shm";
  struct statfs system{};
  if (statfs(folder, &system) != 0 || system.f_type != TMPFS_MAGIC || access(folder, W_OK) != 0)
    return std::nullopt;
  return folder;
}

uint64_t raise_open_file_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{.rlim_cur = limit.rlim_max, .rlim_max = limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

void economise_on_threads() {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
  mallopt(M_ARENA_MAX, kMostArenas);
}

// On Linux niceness belongs to a thread.
void lower_thread_priority() { [[maybe_unused]] const int result = nice(kBackgroundNiceness); }

}  // namespace kvtrie
